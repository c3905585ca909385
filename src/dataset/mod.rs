//! Append-only datasets, and one reader for rows from anywhere.

mod appender;
mod array;
mod as_store;
mod batch;
mod check;
mod folder;
mod lane;
mod manifest;
mod order;
mod passes;
mod reader;
mod recovery;
mod reference;
mod rows;
mod schema;
mod source;
mod table;
mod tail;

pub use appender::Appender;
pub use batch::{Batch, Row};
pub(crate) use check::{Findings, repair, verify};
pub use folder::is_dataset;
pub use order::Order;
pub use passes::{Batches, Scan};
pub use reader::{Dataset, Part};
pub(crate) use recovery::{Leftover, LeftoverKind};
pub use reference::Reference;
pub use rows::Rows;
pub use schema::{Column, ColumnKind, Schema};
