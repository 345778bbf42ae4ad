"""The engine on PyTorch tensors and the reference operations, for a device that has no kernels of ours."""
