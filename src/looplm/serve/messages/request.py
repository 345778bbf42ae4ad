"""Turns a request to /v1/messages into a chat."""

from looplm.serve.conversation import BETWEEN_TEXTS, Conversation, function_tool, named_tool, schema_format
from looplm.serve.encoding import Json
from looplm.serve.errors import ApiError
from looplm.serve.messages.bodies import Message, MessagesBody, Text, Texts, Thinking, ToolResult, ToolUse
from looplm.serve.messages.reply import MessageReply
from looplm.serve.translator import Chat, Translator

_THINKING = {"enabled": True, "disabled": False}  # the other settings leave it to the model
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code opens its system prompt with this note to Anthropic. It differs in each request, so no prefix would recur.
_BILLING_NOTE = "x-anthropic-billing-header:"


def prepare_message(body: MessagesBody, translator: Translator) -> MessageReply:
    return MessageReply(translator.name, translator.chat(body, _chat(body)))


def count_message(body: MessagesBody, translator: Translator) -> int:
    return translator.count(body, _chat(body))


def _chat(body: MessagesBody) -> Chat:
    messages = _messages(body)
    choice = body.tool_choice
    output_format = body.output_config.format or body.output_format
    options = {
        "cap_tokens": True,  # clients must give max_tokens, and give what Anthropic's models allow
        "stop": body.stop_sequences,
        "tools": [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in body.tools],
        "tool_choice": named_tool(choice.name) if choice.type == "tool" else _TOOL_CHOICES[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "enable_thinking": _THINKING.get(body.thinking.type),
        "response_format": schema_format(output_format.schema_) if output_format else None,
        "continue_final_message": messages[-1]["role"] == "assistant" or None,
    }
    return Chat(messages, options)


def _messages(body: MessagesBody) -> list[Json]:
    conversation = Conversation()
    for text in _texts(body.system):
        if text and not (text.startswith(_BILLING_NOTE) and "\n" not in text.strip()):
            conversation.add_text("system", text)
    for index, message in enumerate(body.messages):
        _add(conversation, message, f"messages[{index}]")
    messages = conversation.messages()
    if messages[-1:] == [{"role": "assistant", "content": ""}]:  # there is nothing to go on from
        messages.pop()
    if not messages:
        raise ApiError(400, "messages: all of them are empty")
    if "tool_calls" in messages[-1]:
        raise ApiError(400, "messages: the last has a tool_use block, which a tool_result must follow")
    return messages


def _add(conversation: Conversation, message: Message, place: str) -> None:
    if isinstance(message.content, str):
        conversation.add_text(message.role, message.content)
        return
    for block in message.content:
        match block, message.role:
            case Text(), role:
                conversation.add_text(role, block.text)
            case Thinking(), "assistant":
                conversation.add_reasoning(block.thinking)
            case ToolUse(), "assistant":
                conversation.add_call(block.id, block.name, block.input)
            case ToolResult(), "user":
                text = BETWEEN_TEXTS.join(_texts(block.content or ""))
                conversation.add_result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
            case _:
                raise ApiError(400, f"{place}: a message of the {message.role} cannot have a {block.type} block")


def _texts(content: Texts) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]
