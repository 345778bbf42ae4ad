"""The settings of one request."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from looplm.errors import LooplmError
from looplm.spec.model import describe

MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 64, 1024, 1000

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_OR_ONE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    loops: Any = None  # this and the threshold are checked by the model's spec
    exit_threshold: Any = None
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), _OR_ONE] = []
    ignore_eos: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    @classmethod
    def merged(cls, defaults: dict[str, Any], given: dict[str, Any]) -> "Options":
        """A setting given as None counts as left out."""
        unset = {name for name, value in given.items() if value is None and name in cls.model_fields}
        unset |= {"logprobs"} if given.get("logprobs") is False else set()
        try:
            return cls(**(defaults | {name: value for name, value in given.items() if name not in unset}))
        except ValidationError as error:
            raise LooplmError(describe(error)) from None
