//! Append-only datasets, and readers of rows.
