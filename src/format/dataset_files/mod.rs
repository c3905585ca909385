//! The small formats that datasets are shipped in.
