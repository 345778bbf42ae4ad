"""Experts that are stored as small floats, with a scale for each short run of inputs.

Beside NAME [expert, output, input] lies NAME_scale. NVFP4 has two E2M1 codes to a byte, an E4M3 scale for each 16, and
a factor for each expert: NAME_amax over NAME_outer_scale_denominator. MXFP8 has E4M3 codes, and a power of two for
each 32. Both are read an expert at a time. The engine's CPU kernels take the codes, so nothing is expanded for them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from looplm.checkpoint.families.common import Sources
from looplm.checkpoint.tensors import Stored
from looplm.util.errors import LooplmError

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FACTOR = ("_amax", "_outer_scale_denominator")
_KERNEL_GROUP = 32  # inputs

type Expert = tuple[Tensor, Tensor, float]  # the bytes of its codes and of its scales, [output, byte], and its factor


@dataclass(frozen=True)
class Microscaled(Stored):
    """Its `shape` counts weights, not bytes."""

    codes: Stored
    scales: Stored
    factor: tuple[Stored, ...]  # a numerator for each expert, and one denominator; MXFP8 has neither

    @property
    def kind(self) -> str:
        return "E2M1" if self.factor else "E4M3"

    @property
    def dtype(self) -> torch.dtype:
        """One that holds every weight."""
        return torch.float32 if self.factor else torch.bfloat16

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def experts(self) -> Iterator[Expert]:
        factors = torch.ones(self.shape[0])
        if self.factor:
            numerators, denominator = (part.read().float() for part in self.factor)
            factors = numerators / denominator
        for index, factor in enumerate(factors.tolist()):
            yield _bytes_of(self.codes, index), _bytes_of(self.scales, index), factor

    def read_into(self, numbers: Tensor, first: int = 0) -> None:
        assert len(numbers) == self.numbers
        for place, expert in zip(numbers.view(self.shape), self.experts(), strict=True):
            place.copy_(self._values(*expert))

    def _values(self, codes: Tensor, scales: Tensor, factor: float) -> Tensor:
        if self.factor:
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
            values = table[torch.stack([codes & 15, codes >> 4], -1).int()]
            sizes = scales.view(torch.float8_e4m3fn).float()
        else:
            values = codes.view(torch.float8_e4m3fn).float()
            sizes = torch.exp2(scales.float() - 127)
        return (values.view(*sizes.shape, -1) * sizes.unsqueeze(-1) * factor).flatten(1)


def _bytes_of(stored: Stored, expert: int) -> Tensor:
    data = torch.empty(stored.shape[1:], dtype=torch.uint8)
    stored.read_bytes_into(data.view(-1), expert * data.numel())
    return data


def with_microscaled(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The same tensors, with each such weight's parts joined under its name."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if len(codes.shape) == 3 and codes.number_type in ("U8", "F8_E4M3") and f"{name}_scale" in tensors:
            factor = tuple(joined.pop(name + ending) for ending in _FACTOR if name + ending in tensors)
            joined[name] = _microscaled(codes, joined.pop(f"{name}_scale"), factor)
    return joined


def _microscaled(codes: Stored, scales: Stored, factor: tuple[Stored, ...]) -> Microscaled:
    experts, outputs, inputs = codes.shape
    if codes.number_type == "U8":
        inputs *= 2
        run = 16
        fits = scales.number_type == "F8_E4M3" and [part.numbers for part in factor] == [experts, 1]
    else:
        run = 32
        fits = scales.number_type in ("U8", "F8_E8M0") and not factor
    if not fits or inputs % run or scales.shape != (experts, outputs, inputs // run):
        raise LooplmError(
            f"{codes.files.folder}: the scales of tensor {codes.name} are those of neither NVFP4 nor MXFP8"
        )
    place = codes.files, codes.file, codes.name, (experts, outputs, inputs), codes.number_type, codes.offset
    return Microscaled(*place, codes, scales, factor)


@dataclass(frozen=True)
class _Parameter:
    """One of ours, as the engine's `StoredRows`."""

    kind: str
    shape: tuple[int, ...]
    values: Callable[[], Tensor]
    experts: Callable[[], Iterator[Expert]] | None = None


@dataclass(frozen=True)
class QuantizedRead:
    """A source's `read`, which also has the `pieces` through which the engine keeps the codes."""

    read: Callable[[str], Tensor]
    tensors: dict[str, Stored]
    sources: Sources
    shapes: dict[str, torch.Size]

    def __call__(self, name: str) -> Tensor:
        return self.read(name)

    def pieces(self, name: str) -> list[_Parameter]:
        piece, *others = self.sources[name]
        stored = self.tensors[piece.name]
        shape = tuple(self.shapes[name])
        if others or not isinstance(stored, Microscaled) or shape[-1] % _KERNEL_GROUP:
            is_narrow = all(self.tensors[each.name].stored_dtype == torch.bfloat16 for each in self.sources[name])
            return [_Parameter("BF16" if is_narrow else "F32", shape, lambda: self.read(name))]

        def experts() -> Iterator[Expert]:
            arranged = piece.arranged or (lambda rows: rows)  # which may only reorder each expert's outputs
            for codes, scales, factor in stored.experts():
                yield arranged(codes[None]).reshape(codes.shape), arranged(scales[None]).reshape(scales.shape), factor

        return [_Parameter(stored.kind, shape, lambda: self.read(name), experts)]
