"""The part of a block that mixes positions. It does so through attention or a recurrent state, which it declares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat

from looplm.spec.choice import Buildable, Frozen, Size, unused
from looplm.spec.costs import DELTA_CHUNK, FLOAT_BYTES, NORM_BYTES, SHORT_CONTEXT, Count, KeysSeen, Step
from looplm.spec.site import Site
from looplm.util.errors import LooplmError
lazy from looplm.model import mixers as modules
lazy from looplm.model import relative_attention
lazy from looplm.model.layers import numbers_kept

if TYPE_CHECKING:
    from looplm.spec.model import ModelSpec

_MOST_HEADS_IN_A_GROUP = 128
_MOST_HEAD_DIM = 1024
_MOST_TAPS = 16
_MOST_BIAS_RANK = 256

Taps = Annotated[int, Field(ge=2, le=_MOST_TAPS)]  # of a short filter


@dataclass(frozen=True)
class KeysAndValues:
    """What `rows.attend` keeps of each token."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # counts the current token
    bias_shape: tuple[int, int] | None = None  # the rank and the extent of a `ScoreBias`

    @property
    def size(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    def objections(self) -> Iterator[str]:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            yield f"{self.heads} heads cannot share {self.kv_heads} KV heads"
        if self.heads > _MOST_HEADS_IN_A_GROUP * self.kv_heads:
            yield f"at most {_MOST_HEADS_IN_A_GROUP} heads can share a KV head"
        if self.head_dim % 4 or not 0 < self.head_dim <= _MOST_HEAD_DIM:
            yield f"head_dim must be a multiple of 4, up to {_MOST_HEAD_DIM}, not {self.head_dim}"
        if self.window is not None and self.window < 1:
            yield "a window holds at least the current token"

    def products(self, keys: KeysSeen, chunk: int) -> float:
        """Multiply-adds for one token."""
        rank, extent = self.bias_shape or (0, 0)
        return self.heads * (2 * self.head_dim * keys(self.window) + rank * min(extent, keys(self.window)))

    def activation_bytes(self, site: Site, step: Step) -> int:
        """Those of the weights or the masks, which grow with the context."""
        if self.bias_shape:  # no fused kernel takes a learned bias
            return step.context * (self.heads * (2 * FLOAT_BYTES + step.number_bytes) + 2 * FLOAT_BYTES)
        softmaxes = 2 if site.kv.local_window else 1
        if step.compiled and not step.on_gpu and step.context <= SHORT_CONTEXT:
            return softmaxes * self.heads * step.context * (FLOAT_BYTES + step.number_bytes)
        windowed = (self.window or step.context) < step.context
        masks = softmaxes if step.packed or windowed or not site.kv.fills_holes else softmaxes - 1
        return masks * step.context * step.number_bytes


@dataclass(frozen=True)
class RecurrentState:
    """What `rows.recur` keeps for all tokens so far: a matrix for each head, and the filter's last inputs."""

    heads: int
    head_dim: int
    taps: int

    @property
    def size(self) -> int:
        return self.heads * self.head_dim * (self.head_dim + 3 * (self.taps - 1))

    def objections(self) -> Iterator[str]:
        if self.heads < 1 or not 0 < self.head_dim <= _MOST_HEAD_DIM or not 0 < self.taps <= _MOST_TAPS:
            yield f"a recurrent state has a head_dim of 1 to {_MOST_HEAD_DIM}, and 1 to {_MOST_TAPS} taps"

    def products(self, keys: KeysSeen, chunk: int) -> float:
        """Multiply-adds for one token. `chunk` is 0 for the recurrence itself."""
        return 3 * self.heads * self.head_dim * (self.head_dim + chunk)

    def activation_bytes(self, site: Site, step: Step) -> int:
        inner = self.heads * self.head_dim
        chunk = min(step.context, DELTA_CHUNK)
        return FLOAT_BYTES * (24 * inner + 7 * self.heads * chunk + inner * self.head_dim // chunk)


class Mixer(Buildable):
    """Its module maps (x, rows) to as many channels, and calls `rows.attend` or `rows.recur` once."""

    axis = "mixer"
    reads_local_window: ClassVar[bool] = False  # whether its module blends in the window of kv 'shared-window'
    inputs: ClassVar[int] = 1  # that its module can tell apart; the others may follow `rows`

    @property
    def pools(self) -> int:
        """Where residuals are pooled: 1 if its inputs share a pool and a norm, or else `inputs`."""
        return 1

    @property
    def history_size(self) -> int:
        """The numbers that its calls of `rows.history` keep, all together."""
        return 0

    def cache(self) -> KeysAndValues | RecurrentState:
        raise LooplmError(f"mixer '{self.kind}' needs a cache method, which returns KeysAndValues or RecurrentState")

    @property
    def recurrent(self) -> bool:
        return isinstance(self.cache(), RecurrentState)

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        return self.cache().objections()

    def activation_bytes(self, site: Site, step: Step) -> int:
        """What a token's visit keeps for the backward pass, besides what the cache's own operation does."""
        return numbers_kept(self.build(site)) * step.number_bytes

    def widened(self, ratio: float) -> Mixer:
        """For a model that is `ratio` times as wide."""
        raise LooplmError(f"--match changes the width, so mixer '{self.kind}' needs a widened method")


class _Heads(Mixer):
    heads: Size
    kv_heads: Size
    head_dim: Annotated[int, Field(gt=0, le=_MOST_HEAD_DIM, multiple_of=4)]
    window: Size | None = None  # counts the current token

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def widened(self, ratio: float) -> Mixer:
        groups = max(1, round(self.kv_heads * ratio))
        return self.replace(heads=groups * max(1, round(self.heads * ratio / groups)), kv_heads=groups)


class Attention(_Heads):
    kind: Literal["attention"] = "attention"
    qk_norm: Literal["none", "head", "all", "unit"] = "none"  # unit: heads of length 1, and a gain on q after RoPE
    qk_bias: bool = False
    output_gate: bool = False
    qkv_bias: bool = Field(default=False, exclude_if=unused)
    out_bias: bool = Field(default=False, exclude_if=unused)
    gate_gain: bool = Field(default=False, exclude_if=unused)  # a learned gain inside the output gate
    unit_output: bool = Field(default=False, exclude_if=unused)  # all heads' output together is scaled to length 1

    reads_local_window = True

    @property
    def norm_widths(self) -> tuple[int, ...]:
        """Of the queries' RMSNorm and the keys', if they have one."""
        widths = {"head": (self.head_dim, self.head_dim), "all": (self.q_width, self.kv_width)}
        return widths.get(self.qk_norm, ())

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        yield from super().objections(spec)
        if self.gate_gain and not self.output_gate:
            yield "gate_gain needs output_gate"

    def build(self, site: Site) -> modules.Attention:
        return modules.Attention(self, site)

    def cache(self) -> KeysAndValues:
        return KeysAndValues(self.heads, self.kv_heads, self.head_dim, self.window)

    def parameters(self, site: Site) -> Count:
        count = site.count_linear(site.width, self.q_width + 2 * self.kv_width, self.qkv_bias)
        count += site.count_linear(self.q_width, site.width, self.out_bias)
        for width in self.norm_widths:
            count += site.count_norm(width)
        if self.qk_bias:
            count += Count(others=self.q_width + self.kv_width)
        if self.output_gate:
            count += site.count_linear(site.width, self.q_width)
        if self.qk_norm == "unit":
            count += Count(others=self.q_width)
        if self.gate_gain:
            count += Count(others=self.q_width)
        if site.kv.local_window:
            count += Count(others=self.q_width + self.heads)
        return count

    def activation_bytes(self, site: Site, step: Step) -> int:
        kept = 3 * (self.q_width + self.kv_width) * step.number_bytes
        if self.output_gate:
            kept += 2 * self.q_width * step.number_bytes
        if self.qk_norm != "none":
            kept += (self.q_width + self.kv_width) * NORM_BYTES
        if self.gate_gain:
            kept += self.q_width * step.number_bytes
        if self.unit_output:
            kept += self.q_width * NORM_BYTES
        if site.kv.local_window:
            kept += self.q_width * (3 * step.number_bytes + FLOAT_BYTES)
        return kept


class LogScale(Frozen):
    """Scores are multiplied by 1 + strength * ln(tokens so far / start), once that is more than 1."""

    start: Size
    strength: PositiveFloat


class RelativeAttention(_Heads):
    """Inkling's: it knows positions from short filters on its keys and values, and from a learned bias by distance."""

    kind: Literal["relative"] = "relative"
    rank: Annotated[int, Field(gt=0, le=_MOST_BIAS_RANK)] = (
        16  # profiles over distance, of which each query takes a mix
    )
    extent: Size = 1024  # the distance at which they end
    taps: Taps = 4
    dynamic_taps: bool = False  # each token adds to the taps of each head
    qk_clip: PositiveFloat | None = None  # the longest that a query or a key may be; by default twice a normed one
    mix_clip: PositiveFloat | None = None  # likewise for a mix
    log_scale: LogScale | None = None
    apart: bool = False  # queries, keys and values each have a pool and a norm

    inputs = 3

    @property
    def pools(self) -> int:
        return self.inputs if self.apart else 1

    @property
    def history_size(self) -> int:
        return 2 * self.kv_width * (self.taps - 1)

    @property
    def query_widths(self) -> tuple[int, ...]:
        """What is made from the query's input: the queries, their mixes, the output gate and the sinks."""
        return self.q_width, self.heads * self.rank, self.q_width, self.heads

    @property
    def kv_outputs(self) -> int:
        return self.kv_width + (self.kv_heads * self.taps if self.dynamic_taps else 0)

    def build(self, site: Site) -> relative_attention.RelativeAttention:
        return relative_attention.RelativeAttention(self, site)

    def cache(self) -> KeysAndValues:
        return KeysAndValues(self.heads, self.kv_heads, self.head_dim, self.window, (self.rank, self.extent))

    def parameters(self, site: Site) -> Count:
        count = site.count_linear(site.width, sum(self.query_widths)) + site.count_linear(self.q_width, site.width)
        count += (site.count_linear(site.width, self.kv_outputs) + Count(others=self.taps * self.kv_width)) * 2
        return count + Count(others=self.q_width + self.rank * (self.heads + self.extent))

    def activation_bytes(self, site: Site, step: Step) -> int:
        filters = 2 * self.kv_width * (2 * self.taps if self.dynamic_taps else self.taps)
        return (10 * self.q_width + 4 * self.heads * self.rank + 3 * self.kv_width + filters) * FLOAT_BYTES


class DeltaNet(Mixer):
    kind: Literal["deltanet"] = "deltanet"
    heads: Size
    head_dim: Annotated[int, Field(gt=0, le=_MOST_HEAD_DIM)]
    taps: Annotated[int, Field(gt=0, le=_MOST_TAPS)] = 4

    def build(self, site: Site) -> modules.DeltaNet:
        return modules.DeltaNet(self, site)

    def cache(self) -> RecurrentState:
        return RecurrentState(self.heads, self.head_dim, self.taps)

    def parameters(self, site: Site) -> Count:
        inner = self.heads * self.head_dim
        maps = site.count_linear(site.width, 4 * inner) + site.count_linear(inner, site.width)
        controls = Count(precise=2 * self.heads * site.width, others=2 * self.heads)
        return maps + controls + site.count_norm(self.head_dim) + Count(others=3 * self.taps * inner)

    def activation_bytes(self, site: Site, step: Step) -> int:
        return 6 * self.heads * self.head_dim * step.number_bytes

    def widened(self, ratio: float) -> Mixer:
        return self.replace(heads=max(1, round(self.heads * ratio)))
