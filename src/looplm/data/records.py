"""What a record means: text, a chat, or a prompt and its completion."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from looplm.util.errors import LooplmError

MAX_MESSAGES = 1024
PIECE_CHARACTERS = 1 << 15
REASONING = ("reasoning_content", "thinking", "reasoning")  # a message's field, under each of its names


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    opens: bool = True


class Completion(NamedTuple):
    place: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    place: str
    messages: list[dict[str, Any]]
    tools: Any = None


type Record = Text | Completion | Chat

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
)
EXPECTED_FIELDS = "text; messages; prompt and completion; question and answer; or instruction and output"
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # files are read with bad bytes as surrogates
_BLANK_LINES = re.compile(r"\A\s*\n")
_LAST_WORD = re.compile(r".*\w(?= \w)|.*\w(?=\W)", re.DOTALL)  # before a space if there is one


def texts_of(record: Record) -> list[str]:
    if isinstance(record, Chat):
        return [str(each[key]) for each in record.messages for key in ("role", "content", *REASONING) if key in each]
    return [record.text] if isinstance(record, Text) else [record.prompt, record.completion]


def layout(names: Iterable[str]) -> tuple[str, ...] | None:
    known = {name.strip().lower() for name in names}
    return next((fields for fields in _LAYOUTS if known.issuperset(fields)), None)


def check_text(text: str, path: object, line: int) -> None:
    """`line` is the one on which `text` starts."""
    if bad := _NOT_TEXT.search(text):
        line += text.count("\n", 0, bad.start())
        cause = "it holds a NUL" if bad[0] == "\0" else f"byte {ord(bad[0]) & 0xFF:#x}"
        raise LooplmError(f"{path}, line {line}: this is not UTF-8 text ({cause}); save the file as UTF-8")


def pieces(blocks: Iterable[str]) -> Iterator[Text]:
    """One document, cut between words, where byte-level tokenizers cut anyway. Blank lines around it are left out."""
    text, opens = "", True
    for block in blocks:
        if len(text) >= PIECE_CHARACTERS // 2:
            cut = match.end() if (match := _LAST_WORD.match(text, len(text) // 2)) else len(text)
            yield Text(text[:cut], opens)
            text, opens = text[cut:], False
        text = _BLANK_LINES.sub("", text + block) if opens else text + block
    text = text[: text.find("\n", len(text.rstrip())) + 1 or None]
    yield Text("" if opens and text.isspace() else text, opens)


def interpret(value: Any, place: str) -> Iterator[Record]:
    """`value` is a JSON value, or a row of a table."""
    try:
        record = _record({"text": value} if isinstance(value, str) else value, place)
    except (ValueError, RecursionError) as error:
        raise LooplmError(f"{place}: {error}") from None
    if isinstance(record, str):
        yield from pieces(record[at : at + PIECE_CHARACTERS] for at in range(0, len(record), PIECE_CHARACTERS))
    else:
        yield record


def _record(value: Any, place: str) -> str | Completion | Chat:
    if not isinstance(value, Mapping):
        raise ValueError(f"a record is an object with named fields, not {value!r:.40}")
    fields = _fields(value)
    if (names := layout(fields)) is None:
        raise ValueError(f"a record needs {EXPECTED_FIELDS}; this one has {', '.join(fields) or 'nothing':.100}")
    first, last = names[0], names[-1]
    if first == "text":
        return _string(fields, "text", may_be_blank=True)
    if first == last:
        messages = _parsed(fields[first], first)
    elif isinstance(fields[first], list) and isinstance(fields[last], list):
        # The prompt's own assistant turns are only context.
        messages = [_message(each) | {"weight": 0} for each in fields[first]] + fields[last]
    elif last == "completion":
        return Completion(place, _string(fields, first, may_be_blank=True), _string(fields, last))
    else:
        extras = [name for name in ("input", "context") if fields.get(name)]
        request = "\n\n".join(_string(fields, name) for name in (first, *extras))
        messages = [{"role": "system", "content": _string(fields, "system")}] if fields.get("system") else []
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": _string(fields, last)}]
    if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
        raise ValueError(f"'{first}' must be a list of at most {MAX_MESSAGES} messages")
    chat = Chat(place, [_message(each) for each in messages], _parsed(fields.get("tools") or None, "tools"))
    if not any(is_response(message) for message in chat.messages[1:]):
        raise ValueError("the chat has no reply from the assistant, so there is nothing to learn from it")
    _check_unicode(json.dumps(chat, ensure_ascii=False, default=str))
    return chat


def is_response(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _fields(value: Mapping[Any, Any]) -> dict[str, Any]:
    """A table gives null for the fields that only other rows have."""
    return {str(name).strip().lower(): field for name, field in value.items() if field is not None}


def _string(fields: Mapping[str, Any], name: str, may_be_blank: bool = False) -> str:
    value = fields[name]
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"'{name}' must be text, not {value!r:.40}")
    if not may_be_blank and not value.strip():
        raise ValueError(f"'{name}' is empty")
    _check_unicode(value)
    return value


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it holds U+{ord(text[error.start]):04X}, which is only half of a character") from None


def _parsed(value: Any, name: str) -> Any:
    """A cell of a table holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"'{name}' is text, but not JSON: {error.msg}") from None


def _message(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a message is an object with a role and content, not {value!r:.40}")
    message = _fields(value)
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content", ""))
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise ValueError(f"a message's role is system, user, assistant or tool, not {role!r:.40}")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    message |= {"role": known, "content": content}
    calls = message.pop("tool_calls", None)
    message["content"] = _string(message, "content", may_be_blank=known != "assistant" or bool(calls))
    return message | ({"tool_calls": _parsed(calls, "tool_calls")} if calls else {})
