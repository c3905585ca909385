//! Datasets, through the public interface.

mod append;
mod read;
mod sample;
mod sources;
