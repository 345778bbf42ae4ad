"""Checks of the engine's kernels on a card. Each records a few operations, as a model would, and replays them as a
graph. The same recording on the reference operations gives the right answer.

On the device "cpu", Triton's interpreter runs the kernels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looplm.ops import reference
from looplm.ops.backend import Slab
from looplm.ops.checks.child import Disagreement
from looplm.ops.checks.compare import TOLERANCES, require_close, require_same_bits
from looplm.ops.cuda.backend import TritonBackend
from looplm.ops.cuda.linear import GROUP
from looplm.ops.paging import TABLE_SLACK, Views
from looplm.ops.records import ANCHOR, DIFFERENCE, LOSSY_CACHES, PAGE_SLOTS, record_bytes
from looplm.ops.tensor.backend import TensorBackend

type Recording = Callable[..., Any]  # of a recorder, then a symbol for each input
_MAX_ROWS = 32
_EXACT = TOLERANCES[torch.float32]
_HEAD_DIM = 128
_NO_WINDOW = 1 << 40


def linear(device: str, bits: int) -> None:
    # A card takes many rows, and many outputs, in other tiles.
    rows, sizes = (19, [130]) if device == "cpu" else (35, [130, 16400])
    x = _random(rows, 200).bfloat16().float()
    for outputs in sizes:
        weight = _random(outputs, 200)

        def product(ops: Any, x: Any, residual: Any, weight: Tensor = weight) -> Any:
            matrix = _matrix(ops.backend, weight, bits)
            return ops.concat(ops.linear(x, matrix), residual + ops.linear(x, matrix))

        _compare_rows(device, product, [x, _random(rows, outputs)], 5 * _EXACT if bits == 4 else _EXACT)


def many_rows(device: str, bits: int) -> None:
    """A card takes them in larger tiles than a few rows, on other instructions, which must give the same bits."""
    rows, width = (17, 64) if device == "cpu" else (70, 1024)
    gain = _random(width)
    weights = _random(2 * width, width), _random(width, width)

    def mlp(ops: Any, x: Any) -> Any:
        up, down = (_matrix(ops.backend, weight / width**0.5, bits) for weight in weights)
        return x + ops.linear(ops.swiglu(ops.linear(ops.rms_norm(x, gain, 1e-5), up)), down)

    _compare_rows(device, mlp, [_random(rows, width)], TOLERANCES[torch.bfloat16])


def rowwise(device: str) -> None:
    gain = _random(64)
    recordings: list[Recording] = [
        lambda ops, x, y: ops.rms_norm(x, gain, 1e-5),
        lambda ops, x, y: y + ops.rms_norm(x, y, 1e-5),
        lambda ops, x, y: ops.swiglu(x) * y[..., :1],
        lambda ops, x, y: ops.total(x + y, 3),
    ]
    for recording in recordings:
        _compare_rows(device, recording, list(_random(2, 3, 192)), _EXACT)


def experts(device: str, bits: int) -> None:
    weights = [_random(3, 64, 48), _random(3, 48, 32)]

    def mixture(ops: Any, x: Any, scores: Any) -> Any:
        return ops.experts(x, scores, *(_matrix(ops.backend, weight, bits) for weight in weights), 2, True)

    tolerance = TOLERANCES[torch.float32 if bits == 32 else torch.bfloat16]
    _compare_rows(device, mixture, [_random(5, 48), _random(5, 3)], tolerance)


def attention(device: str) -> None:
    _compare_attention(device, torch.bfloat16, _NO_WINDOW, settled=597)  # the last rows are guesses
    _compare_attention(device, torch.float32, 40, settled=600)


def long_prompts(device: str) -> None:
    for dtype in TOLERANCES:
        _compare_attention(device, dtype, _NO_WINDOW, settled=1154, length=1154)  # the rows cross a tile's edge


def lossy_cache(device: str, cache_dtype: str) -> None:
    """Four rows at two loops, the second of which a residual cache keeps as differences, against an exact cache."""
    q, *entries = _random(5, 4, 2 * _HEAD_DIM)
    first_loop = [q / 4, *entries[:2]]
    second_loop = [q / 4, *(entries[part] + entries[2 + part] / 2 for part in range(2))]

    def result(backend: TensorBackend, size: float) -> Tensor:
        tables = np.zeros((2, 4 + TABLE_SLACK), np.int64)
        slabs = [backend.allocate(2 * PAGE_SLOTS * record_bytes(_HEAD_DIM, 4)) for _ in tables]
        views = Views(_MAX_ROWS)

        def point(views: Views, table: np.ndarray, slab: Slab, size: float) -> None:
            table[:4] = slab.address + np.arange(4) * record_bytes(_HEAD_DIM, size)
            views.set([(table.ctypes.data, at + 1, 0, at, table[at]) for at in range(4)], [])

        def layer(ops: Any, q: Any, k: Any, v: Any) -> Any:
            return ops.attend(q, k, v, _HEAD_DIM, _NO_WINDOW, views, 0, size)

        point(views, tables[0], slabs[0], size)
        first = _run(backend, layer, first_loop)
        if size == ANCHOR:
            views.differences = Views(_MAX_ROWS)
            point(views.differences, tables[1], slabs[1], DIFFERENCE)
        return torch.cat([first, _run(backend, layer, second_loop)])

    tolerance = {"int8": TOLERANCES[torch.bfloat16], "residual": 0.3}[cache_dtype]
    require_close(result(_kernels(device), LOSSY_CACHES[cache_dtype]), result(_oracle(), 4), tolerance)


def delta_rule(device: str) -> None:
    heads = 2
    taps = _random(4, 3 * heads * _HEAD_DIM)
    strength, decay = _random(2, 3, heads).sigmoid()

    def result(backend: TensorBackend) -> Tensor:
        size = 4 * heads * _HEAD_DIM * (_HEAD_DIM + 3 * (len(taps) - 1))
        slab = backend.allocate(2 * size)
        first = slab.address
        links = np.zeros((_MAX_ROWS, 2), np.int64)
        links[:3] = [(0, first), (first, first), (first, first + size)]  # from nothing, in place, and to a copy

        def recur(ops: Any, qkv: Any, strength: Any, log_decay: Any) -> Any:
            return ops.delta_rule(qkv, taps, strength, log_decay, links, 0)

        return _run(backend, recur, [_random(3, taps.shape[1]), strength, -decay])

    require_close(result(_kernels(device)), result(_oracle()), _EXACT)


def sampling(device: str) -> None:
    # (temperature, top_k, top_p, min_p). At such heat, a limit that is ignored changes the token.
    rules = np.zeros((_MAX_ROWS, 4), np.float32)
    rules[:5] = [(0, 0, 1, 0), (0.7, 0, 1, 0), (9, 20, 1, 0), (9, 0, 0.02, 0), (9, 0, 1, 0.7)]
    keys = np.random.default_rng(0).integers(1 << 64, size=_MAX_ROWS, dtype=np.uint64)
    logits = 3 * _random(5, 5000)

    def tokens(backend: TensorBackend) -> Tensor:
        return _run(backend, lambda ops, x: ops.sample(x, rules, keys), [logits])[:, 0]

    if not tokens(_kernels(device)).equal(tokens(_oracle())):
        raise Disagreement("it chooses other tokens than the reference")


def _kernels(device: str) -> TritonBackend:
    return TritonBackend(torch.device(device))


def _oracle() -> TensorBackend:
    return TensorBackend(torch.device("cpu"))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _matrix(backend: TensorBackend, weight: Tensor, bits: int) -> Any:
    """The oracle gets in float32 the values that the kernel should see."""
    if isinstance(backend, TritonBackend) or bits == 32:
        return backend.packed(weight, bits)
    held = reference.quantize(weight, bits, GROUP.value) if bits <= 8 else weight
    return backend.packed(held.bfloat16(), 32)


def _run(backend: TensorBackend, recording: Recording, inputs: list[Tensor]) -> Tensor:
    rows = len(inputs[0])
    ops = backend.recorder(max(rows, _MAX_ROWS))
    symbols = [ops.new(x.shape[1]) for x in inputs]
    buffers = [ops.pin(symbol) for symbol in symbols]
    result = recording(ops, *symbols)
    out = result if isinstance(result, Tensor) else ops.pin(result)
    ops.seal()
    backend.warm_up()  # before the inputs are there, so that the result must come from replaying a graph
    for buffer, x in zip(buffers, inputs, strict=True):
        buffer[:rows] = x
    ops.run(rows)
    return out[:rows].cpu()


def _compare_rows(device: str, recording: Recording, inputs: list[Tensor], tolerance: float) -> None:
    kernels = _kernels(device)
    got = _run(kernels, recording, inputs)
    require_close(got, _run(_oracle(), recording, inputs), tolerance)
    require_same_bits(_run(kernels, recording, [x[-1:] for x in inputs]), got[-1:])


def _compare_attention(device: str, dtype: torch.dtype, window: int, settled: int, length: int = 600) -> None:
    """The last four rows of a sequence, through the norms of q and k, RoPE, the write to the cache and attention."""
    positions = np.zeros(_MAX_ROWS, np.int64)
    inputs = [_random(4, 2 * _HEAD_DIM), *_random(2, 4, _HEAD_DIM)]
    gains = 1 + _random(2, _HEAD_DIM) / 4
    frequencies = 1e-4 ** torch.linspace(0.5, 1, _HEAD_DIM // 2)
    records = _random(length + -length % PAGE_SLOTS, 2 * _HEAD_DIM).to(dtype)
    order = np.random.default_rng(0).permutation(len(records))[:length]  # slots lie anywhere

    def results(backend: TensorBackend, *counts: int) -> list[Tensor]:
        """For each count in turn, of that many last rows."""
        slab = backend.allocate(records.nbytes)
        backend.at(slab.address, records.nbytes).copy_(records.view(torch.uint8).flatten())
        slots = slab.address + order * record_bytes(_HEAD_DIM, dtype.itemsize)
        table = np.zeros(length + TABLE_SLACK, np.int64)
        table[:settled] = slots[:settled]
        views = Views(_MAX_ROWS)

        def layer(ops: Any, q: Any, k: Any, v: Any) -> Any:
            both = ops.concat(ops.rms_norm(q, gains[0], 1e-6), ops.rms_norm(k, gains[1], 1e-6))
            both = ops.rotate(both, ops.waves(positions, frequencies), False)
            q = both[..., : 2 * _HEAD_DIM]
            k = both[..., 2 * _HEAD_DIM :]
            return ops.attend(q, k, v, _HEAD_DIM, window, views, 0, dtype.itemsize)

        found = []
        for count in counts:
            last = range(length - count, length)
            positions[:count] = last
            rows = [(table.ctypes.data, min(settled, at + 1), 0, at, slots[at]) for at in last]
            views.set(rows, slots[settled:].tolist())
            found.append(_run(backend, layer, [x[-count:] for x in inputs]))
        return found

    together, alone = results(_kernels(device), 4, 1)
    require_close(together, results(_oracle(), 4)[0], TOLERANCES[dtype])
    require_same_bits(alone, together[-1:])
