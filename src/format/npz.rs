//! NumPy `.npz` archives.
