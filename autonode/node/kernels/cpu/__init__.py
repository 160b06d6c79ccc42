"""Numba kernels. Whatever they inline must be in this directory, because their cache key hashes only it."""
