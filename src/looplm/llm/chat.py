"""A chat with its tools and reasoning: what the model is shown, what it may write, and how that is read.

Python, the commands and the server all come through `prepare_chat`.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from looplm.llm.options import ChatOptions, OptionError
from looplm.llm.sizes import check_chat_size, check_text_size
from looplm.llm.tools import ToolChoice, answer_schema, choose_tools
from looplm.text import Tokenizer
from looplm.text.call_forms import JSON_FORM, CallForm
from looplm.text.calls import COMMON_FORMS
from looplm.text.grammar import answer_grammar, messages_grammar
from looplm.text.messages import REASONING_FIELDS, checked_messages
from looplm.text.probes import TemplateProbe
from looplm.text.stream import Turn
from looplm.text.system import has_later_system, with_one_system
from looplm.text.tags import PYTHON_TAG, THINK_START
from looplm.text.template import continued_field
from looplm.text.typed_messages import MESSAGE_FORM
from looplm.util.errors import LooplmWarning

_SHORTHANDS = ("enable_thinking", "append_system", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    turn: Turn
    grammar: str | None
    may_think: bool  # whether a grammar lets the model open its reasoning


def prepare_chat(tokenizer: Tokenizer, context: int, given: Sequence[Any], options: ChatOptions) -> PreparedChat:
    messages = [each.model_dump() if hasattr(each, "model_dump") else each for each in given]  # an SDK's objects
    variables = _template_variables(tokenizer, options)
    declared = options.tools or variables.get("tools") or []
    variables.pop("tools", None)
    check_chat_size(tokenizer, [messages, declared, variables], context)
    choice = choose_tools(declared, options.tool_choice, options.parallel_tool_calls)
    if choice.allowed:
        variables["tools"] = declared
    if has_later_system(messages) and not tokenizer.template.probe(variables).takes_later_system:
        messages = with_one_system(messages)
    text = tokenizer.render_chat(messages, **variables)
    check_text_size(tokenizer, text, context)

    turn = Turn(_prefill(messages, variables), continues=bool(variables.get("continue_final_message")))
    may_think = tokenizer.can_think and variables.get("enable_thinking") is not False
    schema = answer_schema(options.response_format)
    grammar = None
    if tokenizer.message_tokens:
        if choice.allowed:
            turn = _with_calls(turn, tokenizer, choice, [MESSAGE_FORM], tokenizer.template.probe(variables))
        if schema is not None or (choice.allowed and choice.needs_grammar):
            calls = choice.allowed, choice.required, choice.several
            grammar = messages_grammar(tokenizer.message_tokens, schema, *calls, may_think)
    elif choice.allowed:
        probe = tokenizer.template.probe(variables)
        form = _call_form(probe)
        forms = _forms_to_read(form)
        if schema is not None or choice.needs_grammar:
            grammar = answer_grammar(schema, choice.allowed, form, choice.required, choice.several)
            forms = [form if form.has_tag else replace(form, after_text=False)]  # only what the grammar checks
        turn = _with_calls(turn, tokenizer, choice, forms, probe)
    elif schema is not None:
        grammar = answer_grammar(schema)
    return PreparedChat(tokenizer.encode_rendered(text), turn, grammar, may_think)


def can_switch_thinking(tokenizer: Tokenizer) -> bool:
    return tokenizer.template.mentions("enable_thinking") or tokenizer.message_tokens is not None


def takes_effort(tokenizer: Tokenizer) -> bool:
    return can_switch_thinking(tokenizer) or tokenizer.template.mentions("reasoning_effort")


def _template_variables(tokenizer: Tokenizer, options: ChatOptions) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    effort = options.reasoning_effort
    if effort:
        if effort != "none" and not takes_effort(tokenizer):
            raise OptionError("this model's chat template has no thinking switch", "reasoning_effort")
        variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
    named = {name: getattr(options, name) for name in _SHORTHANDS}
    variables |= options.template_options | {name: value for name, value in named.items() if value is not None}
    if tokenizer.message_tokens and variables.get("enable_thinking") is False:  # such a template knows only efforts
        variables["reasoning_effort"] = "none"
    return variables


def _prefill(messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
    if not variables.get("continue_final_message"):
        return ""
    (last,) = checked_messages(messages[-1:])
    field = continued_field(variables["continue_final_message"])
    return THINK_START + last[field] if field in REASONING_FIELDS else last[field]


def _call_form(probe: TemplateProbe) -> CallForm:
    if probe.writes_calls and probe.call_form is None:
        message = "this chat template writes tool calls in a form that looplm cannot read; they come back as text"
        warnings.warn(message, LooplmWarning, stacklevel=1)
    return probe.call_form or JSON_FORM


def _forms_to_read(form: CallForm) -> list[CallForm]:
    """The template's own, and those that models write whatever they are asked for."""
    forms = [form, *COMMON_FORMS]
    if not form.opening:
        forms.append(replace(form, opening=PYTHON_TAG, after_text=True))
    elif form.opening.strip() == PYTHON_TAG:
        forms.append(replace(form, opening="", after_text=False))
    return list(dict.fromkeys(forms))


def _with_calls(
    turn: Turn, tokenizer: Tokenizer, choice: ToolChoice, forms: Sequence[CallForm], probe: TemplateProbe
) -> Turn:
    call_tokens = tokenizer.hidden_in("\0".join(literal for form in forms for literal in form.literals))
    return replace(turn, tools=choice.allowed, forms=forms, call_tokens=call_tokens, short_ids=probe.wants_short_ids)
