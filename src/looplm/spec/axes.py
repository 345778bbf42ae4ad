"""The choices on each axis of a design. A choice with no required settings may be written as its name alone."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat

MAX_LOOPS = 256
MAX_BLOCKS = 1024

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Loops = Annotated[int, Field(gt=0, le=MAX_LOOPS)]
_BY_KIND = Field(discriminator="kind")
_OR_NAME = BeforeValidator(lambda value: {"kind": value} if isinstance(value, str) else value)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Any:
        """A validated copy with some fields changed."""
        return type(self)(**(dict(self) | changes))


class Shape(Frozen):
    """How many blocks run once before the loop, in it, and once after it."""

    prelude: NonNegativeInt = 0
    core: Size
    coda: NonNegativeInt = 0
    order: Literal["cycle", "sequence"] = "cycle"  # blocks 1 2 1 2, or 1 1 2 2


# Mixers


class Attention(Frozen):
    kind: Literal["attention"] = "attention"
    heads: Size
    kv_heads: Size
    head_dim: Annotated[int, Field(gt=0, le=1024, multiple_of=4)]
    window: Size | None = None  # counts the current token
    qk_norm: Literal["none", "head", "all"] = "none"
    qk_bias: bool = False
    output_gate: bool = False

    @property
    def recurrent(self) -> bool:
        """Whether it keeps one state for all tokens so far."""
        return False


class DeltaNet(Frozen):
    kind: Literal["deltanet"] = "deltanet"
    heads: Size
    head_dim: Annotated[int, Field(gt=0, le=1024)]
    taps: Annotated[int, Field(gt=0, le=16)] = 4

    @property
    def recurrent(self) -> bool:
        """Whether it keeps one state for all tokens so far."""
        return True


Mixer = Annotated[Attention | DeltaNet, _BY_KIND]


# MLPs


class Dense(Frozen):
    kind: Literal["swiglu", "gelu"] = "swiglu"
    width: Size


class Experts(Frozen):
    kind: Literal["experts"] = "experts"
    width: Size
    count: Size
    top_k: Size
    renormalize: bool = True


Mlp = Annotated[Dense | Experts, _BY_KIND]

# Where a block's norms stand. With f the mixer or the MLP:
Norms = Literal[
    "before",  # x + f(N x)
    "around-branch",  # x + N f(N x)
    "around-sum",  # N(x + f(N x))
    "after-branch",  # x + N f(x)
    "after-sum",  # N(x + f(x))
]


# Positions


class Yarn(Frozen):
    kind: Literal["yarn"] = "yarn"
    factor: PositiveFloat
    original_context: Size
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None
    truncate: bool = True


class Llama3Scaling(Frozen):
    kind: Literal["llama3"] = "llama3"
    factor: PositiveFloat
    original_context: Size
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat


class LinearScaling(Frozen):
    kind: Literal["linear"] = "linear"
    factor: PositiveFloat


class Rope(Frozen):
    kind: Literal["rope"] = "rope"
    theta: Annotated[float, Field(gt=1)] = 10000
    adjacent: bool = False  # pair channel 2i with 2i + 1, not i with i + head_dim / 2
    scaling: Annotated[Yarn | Llama3Scaling | LinearScaling, _BY_KIND] | None = None


class OtherPositions(Frozen):
    kind: Literal["learned", "none"]


Positions = Annotated[Rope | OtherPositions, _BY_KIND, _OR_NAME]


# Carry between loops


class _Carry(Frozen):
    kind: str

    @property
    def from_previous_position(self) -> bool:
        """Whether a loop continues the token before."""
        return self.kind == "shift"

    @property
    def starts_from_noise(self) -> bool:
        """Whether the first state is noise."""
        return self.kind in ("adapter", "decay")

    @property
    def ends_in_norm(self) -> bool:
        """Whether each loop ends in a norm."""
        return self.kind == "norm"


class PlainCarry(_Carry):
    kind: Literal["none", "norm", "input", "shift", "gated"] = "none"


class RandomStateCarry(_Carry):
    """The loop refines a state that starts as noise, and sees its input afresh each time."""

    kind: Literal["adapter", "decay"]
    state_std: PositiveFloat | None = None  # by default 0.63 for the adapter, and sqrt(2 / (5 width)) for decay
    initial_state: Literal["random", "zeros"] = "random"
    norm_output: bool = False  # put the model's final norm before the coda too


Carry = Annotated[PlainCarry | RandomStateCarry, _BY_KIND, _OR_NAME]


# Knowing the loop


class PlainConditioning(Frozen):
    kind: Literal["none", "step-code", "modulation"] = "none"


class Lora(Frozen):
    kind: Literal["lora"] = "lora"
    rank: Size = 8


class ResidualScale(Frozen):
    kind: Literal["residual-scale"] = "residual-scale"
    strength: PositiveFloat = 1  # each branch is multiplied by strength / (loops * sqrt(core blocks))


Conditioning = Annotated[PlainConditioning | Lora | ResidualScale, _BY_KIND, _OR_NAME]


# Halting

# A learned rule exits when its confidence reaches the threshold, and never at 1. These are the defaults.
LEARNED_RULES = {"fixed": 1.0, "gate": 1.0, "ponder": 0.5, "act": 0.99, "expert-choice": 0.5, "token-choice": 0.5}
# A training-free rule exits when a change falls below the threshold, and never at 0; `argmax` counts steady loops.
LOGIT_RULES = {"entropy": 1e-3, "kl": 1e-3, "minp-kl": 1e-5, "argmax": 5.0}
FREE_RULES = {"latent": 0.03} | LOGIT_RULES


class Halting(Frozen):
    kind: Literal[
        "fixed",
        "gate",
        "ponder",
        "act",
        "expert-choice",
        "token-choice",
        "latent",
        "entropy",
        "kl",
        "minp-kl",
        "argmax",
    ] = "fixed"
    threshold: Annotated[float, Field(ge=0)] | None = None

    @property
    def default_threshold(self) -> float:
        return (LEARNED_RULES | FREE_RULES)[self.kind] if self.threshold is None else self.threshold

    @property
    def reads_logits(self) -> bool:
        return self.kind in LOGIT_RULES

    @property
    def can_exit(self) -> bool:
        """Whether a token can leave early."""
        return self.kind != "fixed"

    @property
    def learned(self) -> bool:
        """Whether the rule is trained with the model."""
        return self.can_exit and self.kind in LEARNED_RULES

    @property
    def training_free(self) -> bool:
        """Whether the rule is for inference alone."""
        return self.kind in FREE_RULES

    @property
    def predicts_at_every_loop(self) -> bool:
        """Whether every loop was trained to predict."""
        return self.kind in ("gate", "ponder")


HaltingChoice = Annotated[Halting, _OR_NAME]


# Which keys and values a loop reads


class _Kv(Frozen):
    kind: str

    @property
    def overwrites(self) -> bool:
        """Whether later loops overwrite a slot."""
        return self.kind in OVERWRITING_KV

    @property
    def one_token_at_a_time(self) -> bool:
        """Whether a token must finish before the next starts."""
        return self.kind == "modulo"

    @property
    def shared(self) -> bool:
        """Whether all loops read the first loop's entries."""
        return self.kind in SHARING_KV

    @property
    def merges_generated(self) -> bool:
        """Whether a generated token keeps one slot, and a prompt token one for each loop."""
        return self.kind == "last-loop"


class PlainKv(_Kv):
    kind: Literal["per-loop", "active", "shared", "last-loop"] = "per-loop"


class SharedWindowKv(_Kv):
    kind: Literal["shared-window"] = "shared-window"
    window: Size = 64  # counts the current token


class ModuloKv(_Kv):
    kind: Literal["modulo"] = "modulo"
    slots: Loops


def _with_slots(value: Any) -> Any:
    """Reads the short form, such as modulo:4."""
    kind, _, slots = value.partition(":") if isinstance(value, str) else ("", "", "")
    return {"kind": kind, "slots": slots} if slots else value


Kv = Annotated[PlainKv | SharedWindowKv | ModuloKv, _BY_KIND, _OR_NAME, BeforeValidator(_with_slots)]
SHARING_KV = ("shared", "shared-window")
OVERWRITING_KV = ("last-loop", "modulo")
