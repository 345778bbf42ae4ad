"""The engine's kernels for NVIDIA cards, in Triton.

`recorder` turns each operation into a kernel launch, and `graphs` captures a pass's launches so that one call replays
them. Each kernel's file has the kernel, whose capital parameters are fixed at compile time, then the function that
launches it. A *program* is one instance of a kernel, and works on one *tile* of the result.

The order of sums does not depend on the number of rows, so a row's result never depends on the other rows.
"""
