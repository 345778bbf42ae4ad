"""Which keys and values a loop reads. A sequence keeps lists of slots, called tracks, and each loop has one of them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from looplm.spec.choice import Choice, Loops, Size

if TYPE_CHECKING:
    from looplm.spec.model import ModelSpec


class Kv(Choice):
    axis = "kv"
    shared: ClassVar[bool] = False  # whether all loops read the first loop's entries
    fills_holes: ClassVar[bool] = True  # whether deeper loops read the deepest entry of a token that left early
    overwrites: ClassVar[bool] = False  # whether a later loop takes an earlier one's slot; only the engine does that
    merges_generated: ClassVar[bool] = False  # whether a generated token has one slot, and a prompt token one a loop
    reads_last_loop: ClassVar[bool] = False  # whether each loop of a generated token reads the prompt's last loop
    one_token_at_a_time: ClassVar[bool] = False  # whether even a prompt's token must finish before the next starts
    takes_differences: ClassVar[bool] = False  # whether a residual cache may keep one loop relative to another

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Also reads the short form, such as modulo:4 or shared-window:16."""
        if isinstance(value, str) and ":" in value:
            kind, _, number = value.partition(":")
            value = {"kind": kind, "window" if kind.endswith("-window") else "slots": number}
        return super().parse(value)

    @property
    def local_window(self) -> int | None:
        """How many entries of its own each later loop keeps, beside the shared ones."""
        return None

    @property
    def recent_window(self) -> int | None:
        """Of how many tokens a generated one reads its own loop's entries, if it reads the last loop's of the rest."""
        return None

    def recent_window_at(self, visit: int, mixer_window: int | None) -> tuple[int | None, int]:
        """`recent_window` for one visit of a loop, and the first loop that it holds for."""
        return None, 0

    @property
    def is_engine_only(self) -> bool:
        """Whether it is defined token by token. The forward pass then runs it as per-loop."""
        return self.overwrites or self.recent_window is not None

    @property
    def keeps_prompts_whole(self) -> bool:
        """Whether a prompt runs as under per-loop, and so a generated token does not leave what it would in one."""
        return self.merges_generated or self.recent_window is not None

    def track(self, loop: int) -> int:
        return 0 if self.shared else loop

    def writes(self, loop: int) -> bool:
        return self.overwrites or self.track(loop) == loop

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        mixers = {block.mixer for stage in spec.stages if stage.looped for block in stage.blocks}
        attending = [mixer for mixer in mixers if not mixer.recurrent]
        if not attending:
            yield f"kv '{self.kind}' needs attention in the loop, and there is none"
        for mixer in attending:
            if self.local_window and not mixer.reads_local_window:
                yield f"mixer '{mixer.kind}' does not read the window of kv '{self.kind}'"


class PerLoopKv(Kv):
    kind: Literal["per-loop"] = "per-loop"

    takes_differences = True

    def objections(self, spec: ModelSpec) -> Iterator[str]:
        yield from ()


class ActiveKv(Kv):
    kind: Literal["active"] = "active"

    fills_holes = False


class SharedKv(Kv):
    kind: Literal["shared"] = "shared"

    shared = True


class SharedWindowKv(Kv):
    kind: Literal["shared-window"] = "shared-window"
    window: Size = 64  # counts the current token

    shared = True

    @property
    def local_window(self) -> int:
        return self.window


class LastLoopKv(Kv):
    kind: Literal["last-loop"] = "last-loop"

    overwrites = True
    merges_generated = True


class SharedLastKv(Kv):
    kind: Literal["shared-last"] = "shared-last"

    overwrites = True
    merges_generated = True
    reads_last_loop = True


class SharedLastWindowKv(Kv):
    """2DSD's rule."""

    kind: Literal["shared-last-window"] = "shared-last-window"
    window: Size = 64  # counts the current token
    except_first_visit: bool = True  # of the first loop, which then reads all its own entries
    except_windows: bool = False  # whether a block with a sliding window reads all its own

    @property
    def recent_window(self) -> int:
        return self.window

    def recent_window_at(self, visit: int, mixer_window: int | None) -> tuple[int | None, int]:
        if mixer_window and self.except_windows:
            return None, 0
        return self.window, int(self.except_first_visit and visit == 0)


class ModuloKv(Kv):
    kind: Literal["modulo"] = "modulo"
    slots: Loops

    overwrites = True
    one_token_at_a_time = True

    def track(self, loop: int) -> int:
        return loop % self.slots
