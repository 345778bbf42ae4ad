"""The operations that models are written in, and the devices that run them.

`interface` lists the operations, and `reference` defines them in PyTorch, which is what training runs. The engine
instead records a model once on a `backend`, and replays it: on the Numba kernels of `cpu`, the Triton kernels of
`cuda`, or the reference through `tensor`. `devices` chooses one, after the `checks` have passed on it.
"""
