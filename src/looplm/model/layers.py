"""Linear maps and norms, shared by all loops or relaxed with a small part for each."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from looplm.model.rows import Rows
from looplm.spec.costs import Count
from looplm.util.errors import LooplmError

type Initializer = Callable[[Tensor], object]


def normal(std: float) -> Initializer:
    return partial(nn.init.trunc_normal_, std=std, a=-3 * std, b=3 * std)


def constant(value: float) -> Initializer:
    return partial(nn.init.constant_, val=value)


def fan_in(inputs: int) -> Initializer:
    return normal(math.sqrt(2 / (5 * inputs)))


class Part(nn.Module):
    """A module whose parameters are declared without values, so that loading a checkpoint never draws any."""

    matrices: tuple[str, ...] = ()  # parameters that only `ops.linear` or `ops.experts` read: the engine packs them
    precise = False  # whether those must never be quantised
    least_bits = 4  # if they are

    def __init__(self) -> None:
        super().__init__()
        self.initializers: dict[str, Initializer] = {}
        self.slowed: dict[str, float] = {}  # parameters that train at this share of the rate

    def declare(self, name: str, shape: tuple[int, ...], initializer: Initializer) -> nn.Parameter:
        self.initializers[name] = initializer
        self.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))
        return self.get_parameter(name)

    def output_weights(self) -> list[Tensor]:
        """Those that, scaled together, scale its output by as much. A part that promises none has an empty list."""
        return []


class Assembly(Part):
    """A whole of parts, made without values: `initialize` or `assign` gives them."""

    def places(self) -> Iterator[tuple[str, Part, str]]:
        """(name, owner, attribute) for each use of a parameter. A tied one has the same name at each."""
        names = {id(parameter): name for name, parameter in self.named_parameters()}
        uses = [(part, *entry) for part in self.modules() for entry in part.named_parameters(recurse=False)]
        for part, attribute, parameter in uses:
            name = names[id(parameter)]
            if not isinstance(part, Part):
                advice = "make it with `site.linear`, `site.norm` or a Part's `declare`"
                raise LooplmError(f"the parameter {name} belongs to a {type(part).__name__}, not a Part; {advice}")
            yield name, part, attribute

    def assign(self, value: Callable[[str], Tensor]) -> None:
        """Set each parameter to value(name), keeping ties."""
        made: dict[str, nn.Parameter] = {}
        for name, part, attribute in self.places():
            if name not in made:
                made[name] = nn.Parameter(value(name))
            setattr(part, attribute, made[name])

    def initialize(self, seed: int) -> None:
        self.assign(lambda name: torch.empty(self.get_parameter(name).shape))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            for name, part, attribute in self.places():
                if attribute not in part.initializers:
                    raise LooplmError(f"the parameter {name} has no initializer; make it with `declare`")
                part.initializers[attribute](getattr(part, attribute))


class Linear(Part):
    matrices: tuple[str, ...] = ("weight",)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        initializer: Initializer | None = None,
        precise: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.precise = precise
        self.has_bias = bias
        self.weight = self.declare("weight", (outputs, inputs), initializer or fan_in(inputs))
        if bias:
            self.bias = self.declare("bias", (outputs,), constant(0))

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        product = rows.ops.linear(x, self.weight)
        return product + self.bias if self.has_bias else product


class RelaxedLinear(Linear):
    """W + B_r A_r at loop r. All loops' factors are stacked and a mask picks each row's, so rows may mix loops."""

    def __init__(self, inputs: int, outputs: int, loops: int, rank: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs)
        self.has_biases = bias
        if bias:  # a whole one for each loop
            self.bias = self.declare("bias", (loops, outputs), constant(0))
        self.loops = loops
        self.rank = rank
        self.lora_a = Linear(inputs, loops * rank)
        self.lora_b = Linear(loops * rank, outputs, constant(0))

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        masks = torch.eye(self.loops, device=device_of(rows)).repeat_interleave(self.rank, 1)
        update = self.lora_b(self.lora_a(x, rows) * rows.ops.lookup(masks, rows.loop), rows)
        product = super().forward(x, rows) + update
        return product + rows.ops.lookup(self.bias, rows.loop) if self.has_biases else product


class Norm(Part):
    """RMSNorm. With `loops`, each loop has its own gain."""

    def __init__(self, width: int, eps: float, loops: int | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = self.declare("weight", (loops, width) if loops else (width,), constant(1))

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        gain = self.weight if self.weight.ndim == 1 else rows.ops.lookup(self.weight, rows.loop)
        return rows.ops.rms_norm(x, gain, self.eps)


class PlainNorm(Part):
    """RMSNorm with no gain, of each run of `width` channels."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.width = width
        self.eps = eps

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        return rows.ops.rms_norm(x, torch.ones(self.width, dtype=x.dtype, device=device_of(rows)), self.eps)


class UnitNorm(Part):
    """Scales each run of `width` channels to length 1. It is an RMSNorm with a constant gain."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.width = width
        self.eps = eps  # is added to the sum of squares

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        gain = torch.full((self.width,), self.width**-0.5, dtype=torch.float32, device=device_of(rows))
        return rows.ops.rms_norm(x, gain, self.eps / self.width).to(x.dtype)


def count_parameters(module: nn.Module) -> Count:
    """A row is taken to be multiplied by each matrix once."""
    count = Count()
    for name, parameter in module.named_parameters():
        path, _, attribute = name.rpartition(".")
        part = module.get_submodule(path)
        if not isinstance(part, Part) or attribute not in part.matrices:
            count += Count(others=parameter.numel())
        elif part.precise:
            count += Count(precise=parameter.numel())
        else:
            count += Count(matrices=parameter.numel())
    return count


def numbers_kept(module: nn.Module) -> int:
    """An estimate of what a row keeps for the backward pass: each linear map's input and output."""
    return sum(sum(part.weight.shape) for part in module.modules() if isinstance(part, Linear))


def split(x: Tensor, at: int) -> tuple[Tensor, ...]:
    """The channels before `at`, and the rest. The gradient of two slices would be two padded copies, summed."""
    return split_into(x, [at, x.shape[-1] - at])


def split_into(x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
    if isinstance(x, Tensor):
        return x.split(list(widths), -1)
    return tuple(x[..., start:end] for start, end in pairwise(accumulate(widths, initial=0)))


def device_of(rows: Rows) -> torch.device:
    return torch.device(rows.loop.device)


def loop_table(rows: Rows, values: list[float]) -> Tensor:
    """values[loop] for each row, as a column. The last value stands for all later loops."""
    return table_column(rows, rows.loop, values)


def table_column(rows: Rows, index: Tensor, values: list[float]) -> Tensor:
    return rows.ops.lookup(torch.tensor(values, device=device_of(rows)).unsqueeze(1), index)
