"""float32 matrix products by oneDNN, for processors on which PyTorch's choice, MKL, leaves the wider vectors unused."""

import functools
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from looplm.ops import reference
from looplm.ops.interface import Ops

_FEWEST_MULTIPLIES = 1 << 22  # below which oneDNN's set-up costs more than it saves


@functools.cache
def _onednn_is_faster() -> bool:
    name = str(torch.cpu.get_capabilities()["cpu_name"])
    return "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()


@torch.library.custom_op("looplm::product", mutates_args=())
def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def _gradients(context: Any, outer: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = context.saved_tensors
    a_needs_one, b_needs_one = context.needs_input_grad
    a_gradient = _product(outer, b.T) if a_needs_one else None
    b_gradient = _product(outer.T, a).T if b_needs_one else None
    return a_gradient, b_gradient


_product.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
_product.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


def _gains(matrix: Tensor, rows: int) -> bool:
    return matrix.is_cpu and matrix.dtype == torch.float32 and rows * matrix.numel() >= _FEWEST_MULTIPLIES


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b"""
    return _product(a, b) if a.ndim == 2 and _gains(b, len(a)) and _onednn_is_faster() else a @ b


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    if not _gains(weight, x.shape[:-1].numel()):
        return reference.linear(x, weight)
    return _product(x.flatten(0, -2).float(), weight.T).unflatten(0, x.shape[:-1])


@functools.cache
def training_ops() -> Ops:
    return cast(Ops, SimpleNamespace(**vars(reference) | {"linear": _linear}) if _onednn_is_faster() else reference)
