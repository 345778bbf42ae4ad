"""Turns a request's body into sequences for the engine. It touches no engine state, so it runs on any thread."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from looplm.llm import LLM
from looplm.llm.requests import MAX_CHARACTERS_PER_TOKEN
from looplm.llm.results import Transcript
from looplm.serve.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody, OneTool, Sampling, SchemaFormat, SomeTools
from looplm.serve.choices import ChatChoice, Choice, TextChoice
from looplm.serve.errors import ApiError
from looplm.serve.settings import Settings
from looplm.spec.axes import MAX_LOOPS
from looplm.text.constraint import Grammars
from looplm.text.grammar import answer_grammar
from looplm.text.tools import Schema, Tool, as_plain_messages, call_form
from looplm.util.errors import LooplmError

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_ECHOED_LOGPROBS = 4_000_000  # each takes some 150 bytes until the answer is sent
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Translator:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        if not llm.tokenizer:
            raise LooplmError("a server answers in text, and this model has no tokenizer.json")
        self._llm, self._tokenizer, self._settings = llm, llm.tokenizer, settings
        self.loops = settings.defaults.get("loops", llm.spec.loops)
        self.trained_loops = llm.spec.trained_loops or (llm.spec.loops, llm.spec.loops)
        self.max_loops = min(MAX_LOOPS, settings.max_loops or max(self.loops, 4 * self.trained_loops[1]))
        if self.loops > self.max_loops:
            raise LooplmError(f"the default depth, {self.loops}, is over the limit of {self.max_loops}; lower --loops")
        self.can_switch_thinking = self._tokenizer.template_mentions("enable_thinking")

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._llm.stop_ids)

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is supported only when it equals n", "best_of")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens may be 0 only with echo", "max_tokens")
        options = self._options(body, COMPLETION_TOKENS) | {"logprobs": body.logprobs}
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            options["prompt_logprobs"] = body.logprobs or 0
        schema = _answer_schema(body)
        grammar = None if schema is None else answer_grammar(schema)
        choices: list[Choice] = []
        echoed = 0
        for prompt in prompts_of(body):
            transcripts = self._samples(partial(self._llm.prepare, prompt, **options), body, grammar)
            if body.echo and body.logprobs is not None:
                echoed += body.n * transcripts[0].result.prompt_tokens * (1 + body.logprobs)
            if echoed > MAX_ECHOED_LOGPROBS:
                message = f"echo would give over {MAX_ECHOED_LOGPROBS:,} log probabilities; send fewer prompts at once"
                raise ApiError(400, message, "logprobs")
            choices += [TextChoice(each, self._tokenizer, prompt, body.echo, body.logprobs) for each in transcripts]
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        variables = self._template_variables(body)
        messages: Any = [message.for_template() for message in body.messages]
        context = self._llm.spec.context
        if len(repr([messages, body.tools, variables])) > MAX_CHARACTERS_PER_TOKEN * context:  # spares tokenising it
            raise LooplmError(f"the messages and tools are far more than the model's context of {context} tokens")
        tools, required = _callable_tools(body)
        shown: Any = body.tools if tools else []
        form = None
        if tools or any(message.tool_calls or message.role == "tool" for message in body.messages):
            form = call_form(self._tokenizer, variables)
            if not form:
                messages = as_plain_messages(messages, shown)
            elif shown:
                variables["tools"] = shown

        schema, grammar = _answer_schema(body), None
        narrowed = len(tools) < len(shown) or not body.parallel_tool_calls or any(tool.strict for tool in tools)
        if schema is not None or (tools and (required or narrowed)):
            grammar = answer_grammar(schema, tools, form or "json", required, body.parallel_tool_calls)
        may_think = self._tokenizer.template_mentions("<think>") and variables.get("enable_thinking") is not False
        top = body.top_logprobs if body.logprobs else None
        prepare = partial(self._llm.prepare, messages, **self._options(body), logprobs=top, template_options=variables)
        return [
            ChatChoice(each, self._tokenizer, tools, top) for each in self._samples(prepare, body, grammar, may_think)
        ]

    def _samples(
        self, prepare: Callable[..., Transcript], body: Body, grammar: str | None, may_think: bool = False
    ) -> list[Transcript]:
        constraint = None
        if grammar:
            if body.ignore_eos:
                raise ApiError(400, "ignore_eos cannot go with a schema or a forced call, which must end", "ignore_eos")
            constraint = self._grammars.constraint(grammar, prepare().sequence.request.prompt, may_think)
        return [prepare(sample=index, constraint=constraint) for index in range(body.n)]

    def _options(self, body: Body, default_tokens: int | None = None) -> dict[str, Any]:
        settings = self._settings
        if not settings.any_name and body.model not in (None, settings.name):
            raise unknown_model(body.model, settings)
        given = body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if body.max_completion_tokens:
            given["max_tokens"] = body.max_completion_tokens
        # A limit that the client did not ask for shrinks to fit.
        options = {"max_tokens": default_tokens, "cap_tokens": "max_tokens" not in given} | settings.defaults | given
        if (loops := body.loops or self.loops) > self.max_loops:
            raise ApiError(400, f"loops is at most {self.max_loops} on this server, not {loops!r:.40}", "loops")
        if body.top_p == 0:
            options |= {"top_p": 1, "top_k": 1}
        return options | {"logit_bias": {int(token): bias for token, bias in body.logit_bias.items()} or None}

    def _template_variables(self, body: ChatBody) -> dict[str, Any]:
        for name in body.chat_template_kwargs:
            if name in _RESERVED_VARIABLES or name.endswith("_token"):
                raise ApiError(400, f"chat_template_kwargs may not set {name:.60}", "chat_template_kwargs")
        variables: dict[str, Any] = {"append_system": self._settings.append_system}
        if effort := body.reasoning_effort:
            if effort != "none" and not self.can_switch_thinking:
                raise ApiError(400, "this model's chat template has no thinking switch", "reasoning_effort")
            variables |= {"enable_thinking": effort != "none", "reasoning_effort": effort}
        named = body.model_dump(include={"enable_thinking", "append_system"}, exclude_none=True)
        return variables | body.chat_template_kwargs | named


def prompts_of(body: CompletionBody) -> list[Any]:
    prompt = body.prompt
    prompts = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else [*prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(400, f"{len(prompts)} prompts times n={body.n} is over the limit of {MAX_CHOICES}", "prompt")
    return prompts


def unknown_model(name: str | None, settings: Settings) -> ApiError:
    return ApiError(404, f"this server has the model {settings.name!r}, not {name!r:.80}", "model", "model_not_found")


def _answer_schema(body: Body) -> Schema | None:
    if isinstance(wanted := body.response_format, SchemaFormat):
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted and wanted.type == "json_object" else None


def _callable_tools(body: ChatBody) -> tuple[list[Tool], bool]:
    """The tools that `tool_choice` allows, and whether one must be called."""
    tools = {tool.name: tool for tool in map(Tool.declared, body.tools)}
    if len(tools) < len(body.tools):
        raise ApiError(400, "two tools have the same name", "tools")
    match choice := body.tool_choice:
        case OneTool():
            names, required = [choice.function["name"]], True
        case SomeTools():
            names = [tool["function"]["name"] for tool in choice.allowed_tools.tools]
            required = choice.allowed_tools.mode == "required"
        case _:
            names, required = [] if choice == "none" else list(tools), choice == "required"
    if unknown := [name for name in names if name not in tools]:
        raise ApiError(400, f"tool_choice names {unknown[0]!r}, which is not in tools", "tool_choice")
    if required and not names:
        raise ApiError(400, "tool_choice is 'required', but there are no tools", "tool_choice")
    return [tools[name] for name in dict.fromkeys(names)], required
