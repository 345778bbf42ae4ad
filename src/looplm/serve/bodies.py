"""What the bodies of all protocols share."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from looplm.llm.options import MAX_CONTRAST, MAX_SALT_LENGTH, MAX_STOP_TOKEN_IDS, MAX_STOPS, StopString

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_MAX_FIELDS = 200

QUICK = Field(fail_fast=True)  # or a long list of wrong items would be described item by item
BY_TYPE = Field(discriminator="type")
ToolName = Annotated[str, Field(pattern="^[A-Za-z0-9_.:/-]{1,128}$")]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[list[StopString], Field(max_length=MAX_STOPS), QUICK]
_IdText = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class Fields(BaseModel):
    """An object of settings. A null counts as left out, and fields that are not listed are kept aside."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > _MAX_FIELDS:
            raise ValueError(f"{len(body)} fields are more than any request has")
        return {key: value for key, value in body.items() if value is not None}

    def unlisted(self) -> Iterator[tuple[str, Any]]:
        """With their values. Those of an inner object have names such as `stream_options.other`."""
        yield from (self.model_extra or {}).items()
        for name in self.model_fields_set & type(self).model_fields.keys():
            inner = getattr(self, name)
            if isinstance(inner, Fields):
                yield from ((f"{name}.{key}", value) for key, value in inner.unlisted())


class Sampling(Fields):
    """The fields that go to `LLM` under the same names."""

    max_tokens: Annotated[int, Field(ge=-1, description="-1 counts as left out.")] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    seed: Annotated[int, Field(description="-1 takes a fresh one.")] | None = None
    stop: StopString | Stops | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKEN_IDS), QUICK] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: Annotated[dict[_IdText, Annotated[float, Field(ge=-100, le=100)]], QUICK] | None = None
    ignore_eos: bool = False
    loops: Annotated[int, Field(ge=1, description="The depth. By default the checkpoint's.")] | None = None
    exit_threshold: Annotated[float, Field(ge=0, description="Lets tokens leave the loop early.")] | None = None
    contrast: Annotated[float, Field(ge=0, le=MAX_CONTRAST, description="Against the first loop.")] | None = None
    adaptive_contrast: bool | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] | None = None


class Body(Sampling):
    model: str | None = None
    stream: bool = False
    # These would not change the answer.
    user: str = ""
    metadata: Any = None
    service_tier: str = ""

    @property
    def has_schema(self) -> bool:
        """Whether a grammar may have to be compiled."""
        return False

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        return 1


class TemplateFields(Body):
    """What a chat in any protocol may tell the chat template."""

    enable_thinking: bool | None = None
    append_system: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}


class OpenAiFields(Fields):
    """They would not change the answer."""

    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: Any = None
    prompt_cache_retention: str = ""


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False
