//! Datasets, through the public interface.

mod append;
mod format;
mod processes;
mod read;
mod sample;
mod sources;
