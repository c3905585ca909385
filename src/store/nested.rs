//! Saving and loading trees.
