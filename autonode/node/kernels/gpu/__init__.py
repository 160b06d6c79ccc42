"""Triton kernels, imported only when a network runs on a GPU."""
