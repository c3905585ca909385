//! NumPy `.npy` files.
