//! Append-only datasets, and one reader for rows from anywhere.
//!
//! An [`Appender`] adds rows to a folder of `.npy` columns, which a [`Schema`] describes, and
//! commits them. A [`Dataset`] reads the committed rows of such folders, or those of any store:
//! singly, in batches, in a shuffled [`Order`] or as windows over a stream of tokens.
//!
//! `docs/datasets.md` has the format on disk, and what a crash can leave.

mod appender;
mod as_store;
mod batch;
mod check;
mod column_writer;
#[cfg(test)]
mod crash_tests;
mod folder;
mod huggingface;
mod iter;
mod lazy;
mod manifest;
mod order;
mod reader;
mod recovery;
mod reference;
mod remote;
mod schema;
mod source;
mod table;
#[cfg(test)]
mod testing;

pub use appender::Appender;
pub use batch::{Batch, Row, Rows};
pub(crate) use check::{Findings, repair, unfinished_parts, verify};
pub use folder::is_dataset;
pub(crate) use folder::{MANIFEST, is_dataset_in, limit_to_committed};
pub use iter::{Batches, Scan};
pub use order::{Blocks, Order};
pub use reader::{Dataset, Part};
pub(crate) use recovery::{Leftover, LeftoverKind};
pub use reference::Reference;
pub use schema::{Column, ColumnKind, Schema};

#[cfg(doctest)]
#[doc = include_str!("../../docs/datasets.md")]
struct Manual;
