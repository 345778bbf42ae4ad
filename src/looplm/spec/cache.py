"""What each visit keeps of a token, and where: the map from (stage, block, loop) to cache slots."""

from dataclasses import dataclass
from itertools import accumulate

from looplm.spec.axes import SHARING_KV, Attention, DeltaNet, Kv, ModuloKv, SharedWindowKv
from looplm.spec.model import ModelSpec, StageSpec


@dataclass(frozen=True, eq=False)
class Store:
    """Blocks of one stage that keep the same things for equally long. One slot serves them all, for one loop."""

    sizes: dict[int, int]  # block -> numbers in a slot
    kv: Kv | None = None  # None for recurrent states, which stand for all tokens so far
    window: int | None = None
    local: bool = False  # the private window of the loops after the first
    head_dim: int = 0

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def offset(self, block: int) -> int:
        return dict(zip(self.sizes, accumulate(self.sizes.values(), initial=0), strict=False))[block]

    def track(self, loop: int) -> int | None:
        """Which of a sequence's lists of slots `loop` reads, if any."""
        if self.local:
            return loop or None
        if isinstance(self.kv, ModuloKv):
            return loop % self.kv.slots
        return 0 if self.kv and self.kv.kind in SHARING_KV else loop

    def writes(self, loop: int) -> bool:
        return self.track(loop) == loop or isinstance(self.kv, ModuloKv)

    @property
    def fills_holes(self) -> bool:
        """Whether deeper loops read the deepest entry of a token that left early. If not, they skip the token."""
        return self.kv is not None and self.kv.kind != "active" and not self.local

    @property
    def merges_generated(self) -> bool:
        """Whether a generated token has one slot, which each of its loops overwrites."""
        return self.kv is not None and self.kv.kind == "last-loop"

    def tracks(self, loops: int) -> list[int]:
        return sorted({track for loop in range(loops) if (track := self.track(loop)) is not None})


def stores(stage: StageSpec) -> list[Store]:
    groups: dict[tuple[int, int | None, bool], dict[int, int]] = {}
    states = {}
    for block, mixer in enumerate(stage.mixers):
        if isinstance(mixer, DeltaNet):
            states[block] = mixer.heads * mixer.head_dim * (mixer.head_dim + 3 * (mixer.taps - 1))
            continue
        size = 2 * mixer.kv_heads * mixer.head_dim
        groups.setdefault((mixer.head_dim, mixer.window, False), {})[block] = size
        if isinstance(stage.kv, SharedWindowKv):
            groups.setdefault((mixer.head_dim, local_window(mixer, stage.kv), True), {})[block] = size
    found = [Store(sizes, stage.kv, window, local, dim) for (dim, window, local), sizes in groups.items()]
    return [*found, Store(states)] if states else found


def local_window(mixer: Attention, kv: SharedWindowKv) -> int:
    return min(kv.window, mixer.window or kv.window)


def stage_loops(spec: ModelSpec, loops: int) -> list[int]:
    """How often each stage runs for a token. A halting rule that reads logits runs the coda after every loop."""
    stages = spec.stages
    return [loops if stage.looped or (stage is stages[-1] and spec.halting.reads_logits) else 1 for stage in stages]
