"""The settings of one request. `keywords.py` and `looplm generate --help` say what each does."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, ValidationError, model_validator

from looplm.engine import Constraint
from looplm.spec.model import describe
from looplm.util.errors import LooplmError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_SALT_LENGTH = 1024
MAX_LOGPROBS = 1000
MAX_CONTRAST = 10

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_OR_ONE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class OptionError(LooplmError):
    """A refusal that one option is to blame for. The server reports it as the error's `param`."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only scores the prompt
    cap_tokens: bool = False  # lower max_tokens to what the context and the memory allow, and do not refuse
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    sample: Annotated[int, Field(ge=0, lt=1 << 32)] = 0  # tells apart the samples of one seed
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    constraint: InstanceOf[Constraint] | None = None
    response_format: dict[str, Any] | None = None  # as in OpenAI's API
    loops: Any = None  # this and the threshold are checked by the model's spec
    exit_threshold: Any = None
    contrast: Annotated[float, Field(ge=0, le=MAX_CONTRAST)] = 0
    adaptive_contrast: bool = False
    stop: Annotated[list[StopString], Field(max_length=MAX_STOPS), _OR_ONE] = Field(default_factory=list)
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKEN_IDS)] = Field(default_factory=list)
    ignore_eos: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    score_from: Annotated[int, Field(ge=1)] = 1
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] = ""

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise ValueError("max_tokens must be at least 1, unless prompt_logprobs is given")
        return self

    @model_validator(mode="after")
    def _has_a_contrast_to_adapt(self) -> Self:
        if self.adaptive_contrast and "contrast" not in self.model_fields_set:
            raise ValueError("adaptive_contrast needs contrast, which is then the largest weight")
        return self

    @classmethod
    def merged(cls, defaults: dict[str, Any], given: dict[str, Any]) -> Self:
        """A setting given as None counts as left out. A `logit_bias` joins the default one, unless it is empty."""
        fields = cls.model_fields
        unset = {name for name, value in given.items() if value is None and name in fields}
        unset |= {name for name in ("logprobs", "prompt_logprobs") if given.get(name) is False}
        settings = defaults | {name: value for name, value in given.items() if name not in unset}
        if (bias := given.get("logit_bias")) and isinstance(bias, Mapping):
            settings["logit_bias"] = {**defaults.get("logit_bias", {}), **bias}
        try:
            return cls(**settings)
        except ValidationError as error:
            raise LooplmError(describe(error)) from None


class ChatOptions(Options):
    # The first three have the shapes of OpenAI's API.
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    # These four are short for entries of `template_options`.
    enable_thinking: bool | None = None
    append_system: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str | None = None
    template_options: dict[str, Any] = Field(default_factory=dict)
