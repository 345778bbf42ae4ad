"""Checks of what `load` and training run on a GPU: values and gradients, against float32 on the CPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from looplm.ops import reference
from looplm.ops.checks.compare import TOLERANCES, require_close

type Operation = Callable[..., Tensor]
_TOLERANCES = TOLERANCES | {torch.float32: 1e-2}  # some containers make PyTorch multiply in TF32
_POSITIONS = 70  # more than one of DeltaNet's chunks
_HEAD_DIM = 64
_WIDTH = 2 * _HEAD_DIM


def operations(device: str) -> None:
    """A build of PyTorch that has no code for the card fails here at its first call."""
    x = _random(2, _POSITIONS, _WIDTH)
    keys_and_values = _random(2, 2, _POSITIONS, _HEAD_DIM)
    for dtype in _dtypes(device):
        _compare(reference.linear, [x, _random(96, _WIDTH)], device, dtype)
        _compare(partial(reference.rms_norm, eps=1e-5), [x, _random(_WIDTH)], device, dtype)
        _compare(reference.swiglu, [x], device, dtype)
        _compare(partial(reference.attend, head_dim=_HEAD_DIM), [x, *keys_and_values], device, dtype)
        _compare(_attend_in_a_window, [x, *keys_and_values], device, dtype)
    _compare(reference.chunked_delta_rule, _delta_rule_inputs(), device, torch.float32)


def grouped_products(device: str) -> None:
    def with_ends(products: Operation) -> Operation:
        ends = torch.tensor([9, 9, 40], dtype=torch.int32)  # the second expert has no rows
        return lambda x, weights: products(x, weights, ends.to(x.device))

    inputs = [_random(40, 64), _random(3, 48, 64)]
    for dtype in _dtypes(device):
        _compare(with_ends(reference.grouped_products), inputs, device, dtype, with_ends(reference.separate_products))


def flash_linear_attention(device: str) -> None:
    _compare(reference.fla_delta_rule, _delta_rule_inputs(), device, torch.bfloat16, reference.chunked_delta_rule)


def _dtypes(device: str) -> list[torch.dtype]:
    """Those that training would choose from."""
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0):
        return [torch.float32, torch.bfloat16]
    return [torch.float32]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _attend_in_a_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    visible = torch.ones(_POSITIONS, _POSITIONS, dtype=torch.bool, device=q.device).tril().triu(-20)
    return reference.attend(q, k, v, _HEAD_DIM, visible)


def _delta_rule_inputs() -> list[Tensor]:
    q, k, v = _random(3, 2, 2, _POSITIONS, _HEAD_DIM)
    strength, log_decay = _random(2, 2, _POSITIONS, 2)
    unit = partial(torch.nn.functional.normalize, dim=-1)
    return [unit(q), unit(k), v, strength.sigmoid(), -log_decay.exp() / 10]


def _compare(
    operation: Operation, inputs: list[Tensor], device: str, dtype: torch.dtype, oracle: Operation | None = None
) -> None:
    """`oracle`, which by default is the operation itself, runs on the CPU."""
    rounded = [x.to(dtype) for x in inputs]
    got = _value_and_gradients(operation, [x.to(device) for x in rounded])
    want = _value_and_gradients(oracle or operation, [x.float() for x in rounded])
    for ours, theirs in zip(got, want, strict=True):
        require_close(ours, theirs, _TOLERANCES[dtype])


def _value_and_gradients(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = operation(*leaves)
    direction = _random(value.numel()).view(value.shape).to(value)
    return [value.detach(), *torch.autograd.grad(value, leaves, direction)]
