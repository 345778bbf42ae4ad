"""The engine's kernels for the CPU.

`recorder` turns each operation into kernel calls on a `tape`, and the threads of `pool` replay that without returning
to Python. Kernels are plain loops that `kernel` compiles with Numba. The innermost loops of products and attention
(`*_tile`, `amx`) are written as LLVM vector instructions, through `emit`.

Every sum has an order that is fixed at compile time, so a row's result never depends on the other rows.
"""
