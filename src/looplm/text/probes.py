"""Learns how a chat template ends a turn and writes tool calls, by having it render made-up chats.

Every name and value in these chats is a word that no template holds, so whatever stands between them is the
template's own text. A form that is found this way counts only if it reads another rendered call back correctly.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from looplm.text.call_forms import Body, Call, CallForm, JsonBody, NamedJsonBody, PythonBody, TaggedBody
from looplm.text.cursor import ANY_ID, TAG, Cursor, words
from looplm.text.messages import REASONING_FIELDS, Message, with_arguments_as_text
from looplm.text.tools import Tool
from looplm.util.errors import LooplmError

_TEXT = "probeText"
_NAME = "probeName"
_OTHER_NAME = "otherName"
_ARGUMENTS = {"probeKeyA": "probeValueA", "probeKeyB": "probeValueB"}
_LONG_ID = "call_" + 24 * "0"

_CALL = Call(_NAME, _ARGUMENTS)
_OTHER_CALL = Call(_OTHER_NAME, {"probeKeyB": "7"})
_NUMBER = 86421
_NUMBER_CALL = Call(_NAME, {"probeKeyC": _NUMBER})
_PROPERTIES = {key: {"type": "string", "description": "A word."} for key in _ARGUMENTS}
_PROPERTIES["probeKeyC"] = {"type": "integer", "description": "A number."}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": _PARAMETERS}}
    for name in (_NAME, _OTHER_NAME)
]
_QUESTION = {"role": "user", "content": "Which?"}
_ANSWER = {"role": "assistant", "content": _TEXT}

_ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_EMPTY_REASONING = re.compile(r"\A\s*(?:<think>\s*)?</think>")
_LAST_TAG = re.compile(rf"({TAG})\s*\Z")

type Render = Callable[[Sequence[Message], dict[str, Any]], str]


class TemplateProbe:
    """What a template does, for one setting of its variables. Each answer is found when first asked for."""

    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def after_last_answer(self) -> str:
        return self._rendered([_QUESTION, _ANSWER]).partition(_TEXT)[2]

    @cached_property
    def after_earlier_answer(self) -> str:
        return self._rendered([_QUESTION, _ANSWER, _QUESTION]).partition(_TEXT)[2]

    @cached_property
    def after_calls(self) -> str:
        """The tag that ends a turn of calls, if that is not the one that ends other turns."""
        return self._calls_and_end([_CALL], as_text=False)[1]

    @cached_property
    def takes_system(self) -> bool:
        return _TEXT in self._rendered([{"role": "system", "content": _TEXT}, _QUESTION])

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether it prints a system message where it stands, and does not refuse, drop or move it."""
        first = {"role": "system", "content": _NAME}
        text = self._rendered([first, _QUESTION, _ANSWER, {"role": "system", "content": _OTHER_NAME}, _QUESTION])
        return _NAME in text and _OTHER_NAME in text.partition(_TEXT)[2]

    @cached_property
    def lists_tools(self) -> bool:
        return self._rendered([_QUESTION], tools=_TOOLS) not in ("", self._rendered([_QUESTION]))

    @cached_property
    def writes_calls(self) -> bool:
        return any(_NAME in self._calls_text([_CALL], as_text) for as_text in (False, True))

    @cached_property
    def writes_results(self) -> bool:
        asked = self._turn([_CALL], self.wants_arguments_as_text) if self.writes_calls else _ANSWER | {"content": "?"}
        result = {"role": "tool", "tool_call_id": ANY_ID, "name": _NAME, "content": _TEXT}
        return _TEXT in self._rendered([_QUESTION, asked, result], tools=_TOOLS)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Given a mapping, such a template fails, or prints it as Python does."""
        as_mapping = self._calls_text([_CALL], as_text=False)
        return self.writes_calls and (_NAME not in as_mapping or repr(_ARGUMENTS) in as_mapping)

    @cached_property
    def wants_short_ids(self) -> bool:
        """Some templates refuse the id of a call unless it has nine letters and digits."""
        turn = self._turn([_CALL], self.wants_arguments_as_text, _LONG_ID)
        return self.writes_calls and not self._rendered([_QUESTION, turn], tools=_TOOLS)

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if the template writes no calls, or writes them in a way that none of our bodies describes."""
        text = self._written(_CALL)
        form = _json_form(text) or _python_form(text) or self._tagged_form(text)
        if form is None or not all(self._reads_back(form, call) for call in (_OTHER_CALL, _NUMBER_CALL)):
            return None
        if self._ends_the_turn(form.opening) or self._holds_the_reasoning(form.opening):
            return None
        if not form.has_tag:
            form = replace(form, after_text=bool(form.initial) and self._writes_text_before_calls())
        several = replace(form, between=_between(form, text, self._written(_CALL, _CALL)))
        return several if self._reads_back(several, _CALL, _OTHER_CALL) else replace(form, several=False)

    def _ends_the_turn(self, opening: str) -> bool:
        """Then the model is stopped before it has written the call."""
        end = re.search(TAG, self.after_last_answer)
        return end is not None and end[0] in opening

    def _holds_the_reasoning(self, opening: str) -> bool:
        """Then what the model writes there is no fixed text."""
        turn = {**self._turn([_CALL], self.wants_arguments_as_text), **dict.fromkeys(REASONING_FIELDS, _TEXT)}
        _, reasoning, after = self._rendered([_QUESTION, turn], tools=_TOOLS).partition(_TEXT)
        return bool(reasoning) and _NAME in after and opening not in after

    def _tagged_form(self, text: str) -> CallForm | None:
        return _tagged_form(text, self._written(Call(_NAME, {})), self._written(_NUMBER_CALL))

    def _written(self, *calls: Call) -> str:
        return self._calls_text(calls, self.wants_arguments_as_text)

    def _reads_back(self, form: CallForm, *calls: Call) -> bool:
        tools = {tool.name: tool for tool in map(Tool.declared, _TOOLS)}
        cursor = Cursor(self._written(*calls), final=True)
        found: list[Call] = []
        try:
            while not cursor.is_at_end():
                found += form.read(cursor, tools)
        except ValueError:
            return False
        return found == list(calls)

    def _writes_text_before_calls(self) -> bool:
        turn = {**self._turn([_CALL], self.wants_arguments_as_text), "content": _TEXT}
        return _NAME in self._rendered([_QUESTION, turn], tools=_TOOLS).partition(_TEXT)[2]

    def _calls_text(self, calls: Sequence[Call], as_text: bool) -> str:
        return self._calls_and_end(calls, as_text)[0]

    def _calls_and_end(self, calls: Sequence[Call], as_text: bool) -> tuple[str, str]:
        """What stands in the place of an answer's text when the answer is these calls, and any end of its own."""
        before, _, after = self._around_answer
        atoms = _ATOM.findall(self._rendered([_QUESTION, self._turn(calls, as_text)], tools=_TOOLS))
        atoms = atoms[shared_length(atoms, _ATOM.findall(before)) :]
        end = len(atoms) - shared_length(atoms[::-1], _ATOM.findall(after)[::-1])
        text = _EMPTY_REASONING.sub("", "".join(atoms[:end])).strip()
        usual_end = re.search(TAG, after)
        if usual_end and (cut := text.find(usual_end[0], text.rfind(calls[-1].name))) > 0:
            return text[:cut].rstrip(), ""  # the template goes on after the turn, where the model stops
        last_tag = _LAST_TAG.search(text)
        ends_differently = usual_end and not re.search(TAG, "".join(atoms[end:]))
        if ends_differently and last_tag and not re.search("tool|/", last_tag[1], re.IGNORECASE):
            return text[: last_tag.start()].rstrip(), last_tag[1]
        return text, ""

    @cached_property
    def _around_answer(self) -> tuple[str, str, str]:
        return self._rendered([_QUESTION, _ANSWER], tools=_TOOLS).partition(_TEXT)

    def _turn(self, calls: Sequence[Call], as_text: bool, call_id: str = ANY_ID) -> Message:
        written = [{"id": call_id, "type": "function", "function": call._asdict()} for call in calls]
        turn = {"role": "assistant", "content": "", "tool_calls": written}
        return with_arguments_as_text(turn) if as_text else turn

    def _rendered(self, messages: Sequence[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, variables | {"add_generation_prompt": False})
        except LooplmError:
            return ""


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """How long a start they have in common."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _json_form(text: str) -> CallForm | None:
    """From the innermost object that holds both name and arguments, or else from the object of the arguments."""
    form = None
    for start in reversed([found.start() for found in re.finditer(r"\{", text)]):
        try:
            fields, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        if fields == _ARGUMENTS and _NAME in text[:start]:
            opening, _, after_name = text[:start].partition(_NAME)
            form = CallForm(opening, NamedJsonBody(after_name), text[end:])
        body = _json_body(fields)
        if body:
            return CallForm(text[:start], body, text[end:])
    return form


def _json_body(fields: dict[str, Any]) -> Body | None:
    names = [key for key, value in fields.items() if value == _NAME]
    arguments = [key for key, value in fields.items() if value in (_ARGUMENTS, json.dumps(_ARGUMENTS))]
    if not (names and arguments):
        return None
    return JsonBody(names[0], arguments[0], tuple(key for key in fields if key not in (names[0], arguments[0])))


def _python_form(text: str) -> CallForm | None:
    found = re.search(rf"{_NAME}\(probeKeyA=[^()]*\)", text)
    return CallForm(text[: found.start()], PythonBody(), text[found.end() :]) if found else None


def _tagged_form(text: str, without_arguments: str, with_number: str) -> CallForm | None:
    parts = [_NAME, *(word for argument in _ARGUMENTS.items() for word in argument)]
    found = re.fullmatch(f"(.*?){'(.*?)'.join(parts)}(.*)", text, re.DOTALL)
    if not found:
        return None
    opening, to_first_key, before_value, to_next_key, _, to_end = found.groups()
    # What follows the name whether or not there are arguments, short of the next tag.
    common = to_first_key[: shared_length(to_first_key, without_arguments.partition(_NAME)[2])]
    after_name = re.sub(r"\s*(?:<[^>]*)?\Z", "", common)
    before_key = to_first_key.removeprefix(after_name)
    after_value = to_next_key.removesuffix(before_key.lstrip()).rstrip()
    closing = to_end.removeprefix(after_value)
    if not all(literal.strip() for literal in (before_key, before_value, after_value, closing)):
        return None
    before_number = with_number.partition("probeKeyC")[2].partition(str(_NUMBER))[0]
    before_json = "" if before_number == before_value else before_number
    return CallForm(opening, TaggedBody(after_name, before_key, before_value, after_value, before_json), closing)


def _between(form: CallForm, one_call: str, two_calls: str) -> str | None:
    """None where the second call has a frame of its own."""
    body = one_call.removeprefix(form.opening).removesuffix(form.closing)
    between = two_calls.partition(body)[2].partition(body)[0]
    return None if not between or words(between) == words(f"{form.closing} {form.opening}") else between
