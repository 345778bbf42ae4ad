"""The body of a request to /v1/messages. Blocks and tools may carry more, such as `cache_control`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from looplm.serve.bodies import BY_TYPE, MAX_MESSAGES, MAX_TOOLS, QUICK, Fields, Stops, TemplateFields, ToolName


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


Texts = str | Annotated[list[Annotated[Text, BY_TYPE]], QUICK]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Annotated[Text | Thinking | ToolUse | ToolResult, BY_TYPE]], QUICK]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others are Anthropic's own, which only its models know
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class _AnyTool(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class _OneTool(Fields):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int = 0
    display: str = ""


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Fields):
    effort: str = ""
    format: _Format | None = None


class MessagesBody(TemplateFields):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES), QUICK]
    system: Texts = ""
    stop_sequences: Stops | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS), QUICK] = Field(default_factory=list)
    tool_choice: Annotated[_AnyTool | _OneTool, BY_TYPE] = _AnyTool(type="auto")
    thinking: _ThinkingConfig = _ThinkingConfig(type="adaptive")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # where `output_config.format` was in its beta
    # These would not change the answer, or only let the server shorten a conversation.
    cache_control: Any = None
    context_management: Any = None
    inference_geo: str = ""
    speed: str = ""

    @property
    def has_schema(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format)
