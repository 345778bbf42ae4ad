"""Checks that a kernel agrees with the reference on this very machine, before it is trusted.

`runner` runs each check once, in a process of its own, and remembers the result. `cards` says which checks a GPU
needs. The checks themselves are in `libraries` and `triton_kernels`, and AMX's is in `cpu.linear_choice`.
"""
