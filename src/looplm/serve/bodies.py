"""The bodies of requests. A field that is not listed here is refused, since it might be meant to change the answer."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, model_validator, with_config

from looplm.llm.options import MAX_SALT_LENGTH, MAX_STOP_LENGTH, MAX_STOP_TOKEN_IDS, MAX_STOPS, ReasoningEffort

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_TOP_LOGPROBS = 20
_MAX_FIELDS = 200

_QUICK = Field(fail_fast=True)  # or a long list of wrong items would be described item by item
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Ids = Annotated[list[int], _QUICK]
_IdText = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > _MAX_FIELDS:  # or each would be described
            raise ValueError(f"{len(body)} fields are more than any request has")
        return {key: value for key, value in body.items() if value is not None}


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class Sampling(_Strict):
    """The fields that go to `LLM` under the same names."""

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS), _QUICK] | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKEN_IDS), _QUICK] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    ignore_eos: bool = False
    loops: Annotated[int, Field(ge=1, description="The depth. By default the checkpoint's.")] | None = None
    exit_threshold: Annotated[float, Field(ge=0, description="Lets tokens leave the loop early.")] | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] | None = None


class _TextFormat(_Strict):
    type: Literal["text", "json_object"]


class _NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # a schema is enforced either way


class _SchemaFormat(_Strict):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class Body(Sampling):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logit_bias: Annotated[dict[_IdText, Annotated[float, Field(ge=-100, le=100)]], _QUICK] = {}
    response_format: Annotated[_TextFormat | _SchemaFormat, Field(discriminator="type")] | None = None
    user: str = ""

    @property
    def has_schema(self) -> bool:
        return self.response_format is not None


class CompletionBody(Body):
    prompt: str | Annotated[list[str], _QUICK] | _Ids | Annotated[list[_Ids], _QUICK]
    echo: bool = False
    logprobs: _TopLogprobs | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class _Part(BaseModel):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class _CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(_Strict):
    model_config = ConfigDict(extra="ignore")  # clients send back our own messages, with their bookkeeping added

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], _QUICK] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[_ToolCall], _QUICK] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        return message


@with_config(ConfigDict(extra="ignore"))
class _Function(TypedDict):
    name: Annotated[str, Field(pattern="^[A-Za-z0-9_.:/-]{1,128}$")]
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]


@with_config(ConfigDict(extra="ignore"))
class _Tool(TypedDict):
    type: Literal["function"]
    function: _Function


def _checked_and_kept(value: Any, check: Any) -> Any:
    """Templates print tools, so their keys must stay as they were sent."""
    check(value)
    return value


class _AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], Field(min_length=1, max_length=MAX_TOOLS), _QUICK]


class _SomeTools(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _OneTool(_Strict):
    type: Literal["function"]
    function: _Function


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES), _QUICK]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS), _QUICK, WrapValidator(_checked_and_kept)] = []
    tool_choice: Literal["auto", "none", "required"] | Annotated[_OneTool | _SomeTools, Field(discriminator="type")] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    append_system: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: Annotated[list[Literal["text"]], _QUICK] = []
    verbosity: Literal["medium"] = "medium"
    # These would not change the answer.
    store: bool = False
    metadata: Any = None
    prediction: Any = None
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: Any = None
    prompt_cache_retention: str = ""

    @property
    def has_schema(self) -> bool:
        return self.response_format is not None or bool(self.tools)
