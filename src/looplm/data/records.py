"""What a record means: text, a chat, a prompt and its completion, or token ids.

Each field is taken out of the record as it is used, so whatever remains at the end can be reported as unused.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from looplm.data.documents import Text, pieces_of
from looplm.data.fields import as_objects, as_text, check_unicode, is_empty, named_fields
from looplm.data.ids import LOSS_MASKS, Ids, take_ids
from looplm.data.messages import (
    Message,
    as_context,
    holds_messages,
    is_plain,
    is_response,
    read_history,
    read_messages,
)
from looplm.text.messages import REASONING_FIELDS
from looplm.util.errors import LooplmError


class Completion(NamedTuple):
    place: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    place: str
    messages: list[Message]
    tools: Any
    options: Mapping[str, Any]  # variables for the template
    plain: bool  # it is one list of roles and texts, or one request and its reply


class Omission(NamedTuple):
    """Something in a record that training will not see."""

    place: str
    what: str
    whole_record: bool = False


class Prompt(NamedTuple):
    """What a record asks."""

    content: str | list[Message]  # text if it is one request and nothing else
    tools: Any
    options: Mapping[str, Any]
    reply: str | None  # the assistant's turn with which the messages ended


type Record = Text | Completion | Chat | Ids | Omission

# The fields that make a record. The first set that a record has decides what it is.
_LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
    ("conversation",),
    ("question", "response"),
    ("prompt", "chosen"),
    ("question", "chosen"),
    ("instruction", "chosen"),
    ("chosen",),
    ("input_ids",),  # last, since text suits any tokenizer
)
_LAYOUT_FIELDS = frozenset(name for names in _LAYOUTS for name in names)
OPTIONAL_FIELDS = frozenset(
    ("system", "history", "input", "context", "tools", "chat_template_kwargs", "label", "labels", "attention_mask")
).union(LOSS_MASKS)
FIELDS = _LAYOUT_FIELDS | OPTIONAL_FIELDS
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chosen")
_PLAIN_CHAT_FIELDS = frozenset(("messages", "conversations", "question", "answer", "instruction", "output", "response"))
EXPECTED_FIELDS = "text; messages; prompt and completion; question and answer; instruction and output; or input_ids"
MAPPING_ADVICE = "to read other columns, name them after the source, as in FILE:question=COLUMN,answer=COLUMN"
PROMPT_FIELDS = ("prompt", "question", "problem", "instruction", "messages", "conversations", "conversation", "text")

# Fields that describe a record and are no part of it.
_METADATA = re.compile(
    r"(.*[_ ])?(id|uuid|idx|index|hash|url|source|dataset|split|subset|category|type|topic|domain|tags?|lang|language"
    r"|licen[cs]e|date|timestamp|meta|metadata|model|score|count|length|path)|unnamed: \d+|__.*__|"
)
_TEXT_KEYS = ("role", "content", *REASONING_FIELDS)  # of a message
_PROSE_SPACES = 3  # a name has fewer


def layout(names: Iterable[str]) -> tuple[str, ...] | None:
    return _layout(tuple(names))


@lru_cache(maxsize=64)  # a file's records have the same few sets of names
def _layout(names: tuple[str, ...]) -> tuple[str, ...] | None:
    known = {name.strip().lower() for name in names}
    return next((fields for fields in _LAYOUTS if known.issuperset(fields)), None)


@lru_cache(maxsize=64)
def rival_fields(wanted: frozenset[str], present: frozenset[str]) -> frozenset[str]:
    """Those that could make a record of another kind than the one that uses most of the `wanted`."""
    fitting = [names for names in _LAYOUTS if present.issuperset(names) and not wanted.isdisjoint(names)]
    if not fitting and wanted.isdisjoint(_LAYOUT_FIELDS):
        return frozenset()
    chosen = max(fitting, key=lambda names: len(wanted.intersection(names)), default=())
    return (present & _LAYOUT_FIELDS) - wanted - frozenset(chosen)


def size_of(record: Record) -> int:
    """In characters, with a little for the record itself."""
    return 64 + (4 * len(record.ids) if isinstance(record, Ids) else sum(map(len, texts_of(record))))


def texts_of(record: Record) -> list[str]:
    match record:
        case Text():
            return [record.text]
        case Completion():
            return [record.prompt, record.completion]
        case Chat():
            return [str(message[key]) for message in record.messages for key in _TEXT_KEYS if key in message]
    return []


def interpret(value: Any, place: str) -> Iterator[Record]:
    """`value` is a JSON value, or a row of a table."""
    try:
        fields = _fields({"text": value} if isinstance(value, str) else value)
        record = _take_record(fields, place)
    except ValueError as error:
        raise LooplmError(f"{place}: {error}") from None
    label = str(fields.get("label")).strip().lower()  # unpaired preference data marks a reply as good or bad
    if isinstance(record, str):
        yield from pieces_of(record)
    elif isinstance(record, Ids) and record.learned is not None and not record.learned[1:].any():
        yield Omission(place, "examples with no token to learn are left out", whole_record=True)
        return
    elif label == "false":
        yield Omission(place, "examples whose 'label' is false are left out", whole_record=True)
        return
    else:
        yield record
        if label == "true":
            del fields["label"]
    for name, field in fields.items():
        if not is_empty(field) and not _is_metadata(name, field):
            yield Omission(place, f"the field {name!r:.40} is not used")
    if isinstance(record, Chat) and record.messages[-1]["role"] != "assistant":
        yield Omission(place, "messages after the assistant's last reply are not used")


def left_out(error: LooplmError) -> Omission:
    """In place of a bad record, for a source with `skip_bad`."""
    return Omission(str(error), "this record and other bad ones are left out", whole_record=True)


def _is_metadata(name: str, value: Any) -> bool:
    """A `source` or a `topic` may also be what the request is about, as in a translation."""
    is_prose = isinstance(value, str) and name in ("source", "topic") and value.count(" ") >= _PROSE_SPACES
    return bool(_METADATA.fullmatch(name)) and not is_prose


def read_prompt(value: Any, place: str) -> Prompt:
    """Reads a record as training does, up to the reply, which it need not have."""
    try:
        return _take_prompt(_fields(value))
    except ValueError as error:
        raise LooplmError(f"{place}: {error}") from None


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a record is an object with named fields, not {value!r:.40}")
    return named_fields(value)


def _take_record(fields: dict[str, Any], place: str) -> str | Completion | Chat | Ids:
    filled = {name for name, field in fields.items() if not is_empty(field)}
    names = layout(fields)
    if names and names[-1] not in filled:  # a CSV file has empty cells where others have nulls
        names = layout(filled | (fields.keys() & {"prompt"})) or names
    if names is None:
        has = ", ".join(fields) or "nothing"
        raise ValueError(f"a record needs {EXPECTED_FIELDS}; this one has {has:.100}; {MAPPING_ADVICE}")
    if names == ("input_ids",):
        return take_ids(fields, place)
    if names == ("text",):
        return as_text(fields.pop("text"), "text", may_be_blank=True)
    if names == ("prompt", "completion") and not any(holds_messages(fields[name]) for name in names):
        prompt = as_text(fields.pop("prompt"), "prompt", may_be_blank=True)
        return Completion(place, prompt, as_text(fields.pop("completion"), "completion"))

    messages = _take_request(fields, names[0])
    if len(names) > 1:
        messages = _with_reply(messages, fields.pop(names[1]), names[1])
    elif not is_empty(fields.get("chosen")):
        messages = _with_reply(messages, fields.pop("chosen"), "chosen")
    messages = _take_earlier_turns(fields, messages)
    if not any(is_response(message) for message in messages[1:]):
        raise ValueError("the chat has no reply from the assistant, so there is nothing to learn from it")
    tools = _take_tools(fields)
    options = _take_options(fields)
    only_texts = all(map(is_plain, messages))  # which were checked as they were read
    if tools or options or not only_texts:
        check_unicode(json.dumps([messages, tools, options], ensure_ascii=False, default=str))
    plain = only_texts and filled - fields.keys() <= _PLAIN_CHAT_FIELDS
    return Chat(place, messages, tools, options, plain)


def _take_prompt(fields: dict[str, Any]) -> Prompt:
    given = [name for name in PROMPT_FIELDS if name in fields]
    if not given:
        has = ", ".join(fields) or "none"
        raise ValueError(f"a problem needs one of {', '.join(PROMPT_FIELDS)}; this has {has:.100}")
    name = next((name for name in given if not is_empty(fields[name])), given[0])
    is_text = name not in _CHAT_FIELDS and not holds_messages(fields[name])
    messages = _take_earlier_turns(fields, _take_request(fields, name))
    reply = None
    if messages and messages[-1]["role"] == "assistant":
        reply = messages[-1]["content"]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError(f"'{name}' has no message for the model to answer")
    tools = _take_tools(fields)
    options = _take_options(fields)
    if is_text and len(messages) == 1 and not tools:
        return Prompt(messages[0]["content"], None, options, None)
    return Prompt(messages, tools, options, reply)


def _take_request(fields: dict[str, Any], name: str) -> list[Message]:
    value = fields.pop(name)
    if name in _CHAT_FIELDS or holds_messages(value):
        return read_messages(value, name)
    paragraphs = [as_text(value, name)]
    for extra in ("input", "context"):
        if not is_empty(fields.get(extra)):
            paragraphs.append(as_text(fields.pop(extra), extra, may_be_blank=True))
    return [{"role": "user", "content": "\n\n".join(filter(str.strip, paragraphs))}]


def _with_reply(request: list[Message], value: Any, name: str) -> list[Message]:
    """Only the reply is learned: the request's own assistant turns are context."""
    if name == "chosen" and isinstance(value, Mapping):  # ShareGPT's is one message
        value = [value]
    if holds_messages(value):
        reply = read_messages(value, name)
    else:
        reply = [{"role": "assistant", "content": as_text(value, name)}]
    if name == "chosen":
        if reply and reply[0]["role"] != "assistant":  # many preference sets repeat the request here
            return reply
        if request[-1:] == reply:  # or the reply there
            request = request[:-1]
    return as_context(request) + reply


def _take_earlier_turns(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Puts the turns that have fields of their own before the messages."""
    has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
    if not is_empty(fields.get("history")):
        start = 1 if has_system else 0
        messages = [*messages[:start], *read_history(fields.pop("history")), *messages[start:]]
    name = "system_prompt" if is_empty(fields.get("system")) else "system"
    if is_empty(fields.get(name)):
        return messages
    system = read_messages([{"role": "system", "content": fields[name]}], name)
    if not has_system:
        del fields[name]
        return system + messages
    if messages[0]["content"] == system[0]["content"]:
        del fields[name]
    return messages


def _take_tools(fields: dict[str, Any]) -> list[Any] | None:
    """`functions` is what OpenAI had before `tools`."""
    tools: list[Any] = as_objects(fields.pop("tools", None), "tools")
    for function in as_objects(fields.pop("functions", None), "functions"):
        tools.append({"type": "function", "function": function})
    return tools or None


def _take_options(fields: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for given in as_objects(fields.pop("chat_template_kwargs", None), "chat_template_kwargs"):
        options |= given
    return options
