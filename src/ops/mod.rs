//! Whole jobs over stores and datasets.
