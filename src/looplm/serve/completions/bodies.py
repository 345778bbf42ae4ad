"""The bodies of requests to /v1/completions and /v1/chat/completions."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, with_config

from looplm.llm.options import ReasoningEffort
from looplm.serve.bodies import (
    BY_TYPE,
    MAX_MESSAGES,
    MAX_TOOLS,
    QUICK,
    Body,
    Fields,
    OpenAiFields,
    StreamOptions,
    TemplateFields,
    ToolName,
)
from looplm.serve.errors import ApiError

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20

_Ids = Annotated[list[int], QUICK]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _TextFormat(Fields):
    type: Literal["text", "json_object"]


class _NamedSchema(Fields):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # a schema is enforced either way


class _SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class ChoicesBody(Body):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    response_format: Annotated[_TextFormat | _SchemaFormat, BY_TYPE] | None = None

    @property
    def has_schema(self) -> bool:
        return self.response_format is not None

    @property
    def choices(self) -> int:
        return self.n


class CompletionBody(ChoicesBody):
    prompt: str | Annotated[list[str], QUICK] | _Ids | Annotated[list[_Ids], QUICK]
    echo: bool = False
    logprobs: _TopLogprobs | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else [*self.prompt]

    @property
    def choices(self) -> int:
        prompts = len(self.prompts)
        if prompts * self.n > MAX_CHOICES:
            raise ApiError(400, f"{prompts} prompts times n={self.n} is over the limit of {MAX_CHOICES}", "prompt")
        return prompts * self.n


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


class Message(Fields):
    model_config = ConfigDict(extra="ignore")  # clients send back our own messages, with their bookkeeping added

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], QUICK] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[_ToolCall], QUICK] | None = None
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
    name: ToolName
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


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], Field(min_length=1, max_length=MAX_TOOLS), QUICK]


class _SomeTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _OneTool(Fields):
    type: Literal["function"]
    function: _Function


class ChatBody(ChoicesBody, TemplateFields, OpenAiFields):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES), QUICK]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS), QUICK, WrapValidator(_checked_and_kept)] = Field(
        default_factory=list
    )
    tool_choice: Literal["auto", "none", "required"] | Annotated[_OneTool | _SomeTools, BY_TYPE] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    modalities: Annotated[list[Literal["text"]], QUICK] = Field(default_factory=list)
    verbosity: Literal["medium"] = "medium"
    # These would not change the answer.
    store: bool = False
    prediction: Any = None

    @property
    def has_schema(self) -> bool:
        return self.response_format is not None or bool(self.tools)
