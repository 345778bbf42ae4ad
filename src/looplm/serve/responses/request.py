"""Turns a request to /v1/responses into a chat."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from looplm.serve.conversation import Conversation, named_tool, schema_format
from looplm.serve.encoding import Json
from looplm.serve.errors import ApiError
from looplm.serve.responses.bodies import (
    AllowedTools,
    CallOutput,
    Content,
    CustomCall,
    FunctionCall,
    Item,
    Message,
    NamedTool,
    Reasoning,
    Reference,
    ResponsesBody,
)
from looplm.serve.responses.kept import KeptItems
from looplm.serve.responses.reply import ResponseReply
from looplm.serve.responses.tools import CUSTOM_INPUT, Tools, function_name
from looplm.serve.translator import Chat, Translator

_ITEM: TypeAdapter[Item] = TypeAdapter(Item)
_LOGPROBS = "message.output_text.logprobs"
_MAX_REFERRED_BYTES = 8 << 20  # as for a body, since a short one can refer to any amount


def prepare_response(body: ResponsesBody, translator: Translator, kept: KeptItems) -> ResponseReply:
    tools = Tools(body.tools)
    transcript = translator.chat(body, _chat(body, tools, translator, kept))
    return ResponseReply(body, translator.name, transcript, tools, kept)


def count_response(body: ResponsesBody, translator: Translator, kept: KeptItems) -> int:
    return translator.count(body, _chat(body, Tools(body.tools), translator, kept))


def referred_bytes(body: ResponsesBody, kept: KeptItems) -> int:
    """The size of the items that it refers to, which cost as much as if the body held them."""
    items = [] if isinstance(body.input, str) else body.input
    size = sum(len(kept.get(item.id) or "") for item in items if isinstance(item, Reference))
    if size > _MAX_REFERRED_BYTES:
        raise ApiError(413, f"the items that input refers to are over the limit of {_MAX_REFERRED_BYTES >> 20} MiB")
    return size


def _chat(body: ResponsesBody, tools: Tools, translator: Translator, kept: KeptItems) -> Chat:
    if _LOGPROBS in body.include:
        raise ApiError(400, f"include: {_LOGPROBS} is not supported; chat completions have them", "include")
    if len(tools.offered) < len(body.tools):
        translator.ignored.note("built-in tool", "web_search")
    text_format = body.text.format
    options = {
        "max_tokens": body.max_output_tokens,
        "cap_tokens": True,  # agents give what OpenAI's models allow
        "tools": tools.functions,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        # Agents send an effort whatever the model is.
        "reasoning_effort": body.reasoning.effort if translator.takes_effort else None,
        "response_format": (
            schema_format(text_format.schema_) if text_format.type == "json_schema" else {"type": text_format.type}
        ),
    }
    return Chat(_messages(body, kept), options)


def _tool_choice(choice: str | NamedTool | AllowedTools) -> str | Json:
    if isinstance(choice, NamedTool):
        return named_tool(function_name(choice.namespace, choice.name))
    if isinstance(choice, AllowedTools):
        allowed = {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


def _messages(body: ResponsesBody, kept: KeptItems) -> list[Json]:
    conversation = Conversation()
    if body.instructions:
        conversation.add_text("system", body.instructions)
    for item in _items(body, kept):
        match item:
            case Message():
                conversation.add_text("system" if item.role == "developer" else item.role, _text(item.content))
            case Reasoning():
                conversation.add_reasoning(_text(item.content or item.summary or ""))
            case FunctionCall() | CustomCall():
                arguments = item.arguments if isinstance(item, FunctionCall) else {CUSTOM_INPUT: item.input}
                conversation.add_call(item.call_id, function_name(item.namespace, item.name), arguments)
            case CallOutput():
                conversation.add_result(item.call_id, _text(item.output))
    messages = conversation.messages()
    if not messages:
        raise ApiError(400, "input is missing or empty", "input")
    return messages


def _items(body: ResponsesBody, kept: KeptItems) -> Iterator[Item]:
    """With each reference replaced by its item."""
    if isinstance(body.input, str):
        yield Message(type="message", role="user", content=body.input)
        return
    for index, item in enumerate(body.input):
        if not isinstance(item, Reference):
            yield item
            continue
        text = kept.get(item.id)
        if text is None:
            message = f"input[{index}]: the item {item.id!r:.80} is not kept here; send items whole, with store: false"
            raise ApiError(400, message, "input")
        yield _ITEM.validate_json(text)


def _text(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
