//! The zip container.
