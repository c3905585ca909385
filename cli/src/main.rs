//! The `tensorfile` command.

fn main() {}
