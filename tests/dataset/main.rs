//! Datasets, through the public interface.

mod append;
mod blocks;
mod format;
mod processes;
mod read;
mod sample;
mod sources;
