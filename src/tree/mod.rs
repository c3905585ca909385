//! Nested values with tensor leaves.
