"""What a run may be told. A name is the same in a recipe, on the command line and in Python.

None stands for a default that depends on the model, the data or the machine; `prepare.py` has it filled in.
"""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat
from pydantic_core import to_jsonable_python

from looplm.data import Overlong, Sources
from looplm.spec.axes import Frozen, Loops, Size
from looplm.spec.choice import unused
from looplm.train.methods import MethodChoice

MAX_STEPS = 10**9
BUDGET_UNITS = ("steps", "tokens", "flops", "minutes", "epochs")
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "p": 1e15}

Share = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(gt=0, le=MAX_STEPS)]
Rank = Annotated[int, Field(ge=0, le=4096)]
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16"}
Precision = Annotated[Literal["float32", "bfloat16"], BeforeValidator(lambda name: _SHORT_NAMES.get(str(name), name))]


def _written_out(amount: object) -> object:
    """Reads "2.5B" and "1,000,000" too."""
    if not isinstance(amount, str):
        return amount
    if re.fullmatch(r"\d{1,3}(,\d{3})+", amount):
        return amount.replace(",", "")
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z])", amount.lower())
    return float(match[1]) * _MULTIPLES[match[2]] if match and match[2] in _MULTIPLES else amount


Amount = Annotated[PositiveFloat, BeforeValidator(_written_out)]


def _rising(ends: tuple[int, int] | None) -> tuple[int, int] | None:
    if ends and ends[0] > ends[1]:
        raise ValueError("give the fewest first, and then the most")
    return ends


_Range = Annotated[tuple[Size, Size] | None, AfterValidator(_rising)]


def _path_as_text(name: object) -> object:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


class Optimising(Frozen):
    """What a stage of any kind of run has."""

    name: str | None = None  # of the stage
    steps: Steps = 300
    loops: Loops | None = None  # the depth, or what random depths are drawn around
    depth: Literal["fixed", "poisson", "log-normal-poisson"] | None = None
    max_loops: Loops | None = None  # of a random depth: by default 4 times `loops`
    backprop_loops: Loops | None = None

    lr: PositiveFloat | None = None
    warmup: Share | None = None
    decay: Share | None = None
    schedule: Literal["wsd", "cosine"] = "wsd"  # the decay is a line, or else a cosine that begins after the warm-up
    decay_to: Share = 0  # of `lr`
    weight_decay: NonNegativeFloat | None = None
    clip: PositiveFloat = 1  # the gradient's largest norm

    micro_batch: Size | None = None  # the most rows that a rank runs at once
    recompute: bool | None = None

    @property
    def budget(self) -> tuple[str, float]:
        """How long the stage is: one of `BUDGET_UNITS`, and how many."""
        others = ((unit, getattr(self, unit, None)) for unit in BUDGET_UNITS if unit != "steps")
        return next(((unit, amount) for unit, amount in others if amount), ("steps", self.steps))


class StageSettings(Optimising):
    tokens: Amount | None = None  # any one of these four stands in place of `steps`
    flops: Amount | None = None
    minutes: Annotated[float, Field(gt=0, le=10**7)] | None = None
    epochs: PositiveFloat | None = None

    data: Any = None  # `looplm.data` checks these two
    validation: Any = None
    mix: dict[str, Annotated[float, Field(gt=0, lt=1)]] | None = None  # more sources, each with its share of the rows
    overlong: Overlong = "refuse"
    batch: Annotated[int, Field(gt=0, le=1 << 20)] | None = None  # rows in a step, over all ranks
    context: Annotated[int, Field(ge=2, le=1 << 24)] | None = None
    objective: MethodChoice | None = None
    teacher: Annotated[str | None, BeforeValidator(_path_as_text)] = None  # a MODEL whose predictions are learned
    teacher_weight: Annotated[float, Field(gt=0, le=1)] = 0.9  # its share of the loss; the data's tokens have the rest
    teacher_temperature: Annotated[float, Field(ge=0.1, le=100)] = 1
    average: float = Field(default=0, ge=0, lt=1, exclude_if=unused)  # the decay of the weights' moving average
    symmetries: bool = Field(default=False, exclude_if=unused)  # each grid is a random variant of its Sudoku
    blanks: _Range = Field(default=None, exclude_if=unused)  # [fewest, most]: fill in a grid until so many are left

    ramp: Share = 0  # of the stage, over which `loops` grows from 1
    ramp_curve: Literal["linear", "sqrt"] = "linear"  # the depth grows as x, or as 1 - sqrt(1 - x)
    regather: bool | None = None  # with `shard`: gather a looped block for each visit, and not once for the step

    @property
    def all_data(self) -> list[Sources]:
        """Everything that the stage reads."""
        return [each for each in (self.data, list(self.mix or ()) or None, self.validation) if each is not None]

    @property
    def source_names(self) -> list[Any]:
        """Those that it trains on."""
        listed = self.data if isinstance(self.data, list | tuple | dict) else [self.data]
        return [*listed, *(self.mix or ())]

    @property
    def extra_data(self) -> dict[str, Any]:
        """`mix` and `validation`, as JSON can hold them."""
        return {"mix": self.mix, "validation": to_jsonable_python(self.validation, fallback=str)}


class RunSettings(Frozen):
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    optimizer: Literal["muon", "adamw"] | None = None
    lora: Annotated[Rank | None, AfterValidator(lambda rank: rank or None)] = None  # 0 turns it off
    tokenizer: str | None = None  # a MODEL to take it from
    chat_template: str | None = None  # "chatml", a file of Jinja or its text, or a MODEL to take it from

    device: Annotated[str, BeforeValidator(str)] = "auto"
    dtype: Precision | None = None  # of the matrix products
    compile: bool | None = None
    shard: bool = False
    save_every: Steps | None = None
    save_dtype: Precision = "float32"
    keep_best: bool = False  # the model that validated best, in best/
    keep_last: Annotated[int, Field(ge=0)] = 0  # the models of that many saves, in saves/
    eval_every: Steps | None = None

    @property
    def optimizer_name(self) -> str:
        return self.optimizer or ("adamw" if self.lora else "muon")

    @property
    def uses_muon(self) -> bool:
        return self.optimizer_name == "muon"
