"""Triton kernels and CUDA graphs. No kernel's tiles depend on the number of rows, so no row depends on another."""
