"""The body of a request to /v1/responses. Items and tools may carry more, such as `id` and `status`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from looplm.llm.options import ReasoningEffort
from looplm.serve.bodies import (
    BY_TYPE,
    MAX_MESSAGES,
    MAX_TOOLS,
    QUICK,
    Fields,
    OpenAiFields,
    StreamOptions,
    TemplateFields,
    ToolName,
)


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Parts = Annotated[list[Annotated[_Text | _Refusal, BY_TYPE]], QUICK]
Content = str | _Parts


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: _Parts | None = None
    summary: _Parts | None = None


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class Reference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """Messages and references may leave it out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput | Reference, BY_TYPE, BeforeValidator(_with_type)
]


class FunctionTool(BaseModel):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _FreeText(BaseModel):
    type: Literal["text"]


class _Grammar(BaseModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(BaseModel):
    """It takes one text, in the place of arguments."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[_FreeText | _Grammar, BY_TYPE] | None = None


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool | CustomTool, BY_TYPE]], Field(max_length=MAX_TOOLS), QUICK]


class WebSearch(BaseModel):
    """Codex offers it to every model, beside its own tools."""

    type: Literal["web_search"]


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1, max_length=MAX_TOOLS), QUICK]


class _TextFormat(Fields):
    type: Literal["text", "json_object"]


class _SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # a schema is enforced either way


class _TextConfig(Fields):
    format: Annotated[_TextFormat | _SchemaFormat, BY_TYPE] = _TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"


class _ReasoningConfig(Fields):
    effort: ReasoningEffort | None = None
    summary: str = ""


Tool = Annotated[FunctionTool | CustomTool | Namespace | WebSearch, BY_TYPE]


class ResponsesBody(TemplateFields, OpenAiFields):
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES), QUICK] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS), QUICK] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Annotated[NamedTool | AllowedTools, BY_TYPE] = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    include: Annotated[list[str], QUICK] = Field(default_factory=list)
    store: bool = True  # whether a later request may refer to the answer's items
    # These would not change the answer, or only let the server shorten a conversation.
    stream_options: StreamOptions = StreamOptions()
    max_tool_calls: int = 0  # of built-in tools
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None

    @property
    def has_schema(self) -> bool:
        return bool(self.tools) or self.text.format.type != "text"
