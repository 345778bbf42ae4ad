"""Turns a request's body into sequences for the engine. It touches no engine state, so it runs on any thread."""

from typing import Any

from looplm.llm import LLM
from looplm.llm.chat import can_switch_thinking
from looplm.llm.results import Transcript
from looplm.serve.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody, Sampling
from looplm.serve.choices import ChatChoice, Choice, TextChoice, count_logprobs
from looplm.serve.errors import ApiError
from looplm.serve.settings import Settings
from looplm.spec.axes import MAX_LOOPS
from looplm.util.errors import LooplmError

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_LOGPROBS = 4_000_000  # in one answer; each takes some 150 bytes until it is sent
MAX_PROMPT_TOKENS = 4_000_000  # over all the choices of one request
_RESERVED_VARIABLES = ("messages", "tools")
_CHAT_OPTIONS = {
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "enable_thinking",
    "append_system",
    "add_generation_prompt",
    "continue_final_message",
}


class Translator:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        if not llm.tokenizer:
            raise LooplmError("a server answers in text, and this model has no tokenizer.json")
        self._llm = llm
        self._tokenizer = llm.tokenizer
        self._settings = settings
        self.loops = settings.defaults.get("loops", llm.spec.loops)
        self.trained_loops = llm.spec.trained_loops or (llm.spec.loops, llm.spec.loops)
        self.max_loops = min(MAX_LOOPS, settings.max_loops or max(self.loops, 4 * self.trained_loops[1]))
        if self.loops > self.max_loops:
            raise LooplmError(f"the default depth, {self.loops}, is over the limit of {self.max_loops}; lower --loops")
        self.can_switch_thinking = can_switch_thinking(self._tokenizer)

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is supported only when it equals n", "best_of")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens may be 0 only with echo", "max_tokens")
        options = self._options(body, COMPLETION_TOKENS) | {"logprobs": body.logprobs}
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            options["prompt_logprobs"] = body.logprobs or 0
        firsts: list[Transcript] = []
        choices: list[Choice] = []
        for prompt in prompts_of(body):
            firsts.append(self._llm.prepare(prompt, **options))
            _check_totals(firsts, body.n)
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
            choices += [TextChoice(each, self._tokenizer, text, body.echo) for each in _samples(firsts[-1], body.n)]
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        for name in body.chat_template_kwargs:
            if name in _RESERVED_VARIABLES or name.endswith("_token"):
                raise ApiError(400, f"chat_template_kwargs may not set {name:.60}", "chat_template_kwargs")
        first = self._llm.prepare(
            [message.for_template() for message in body.messages],
            **self._options(body),
            **body.model_dump(include=_CHAT_OPTIONS),
            tools=body.tools,
            logprobs=body.top_logprobs if body.logprobs else None,
            template_options={"append_system": self._settings.append_system} | body.chat_template_kwargs,
        )
        _check_totals([first], body.n)
        return [ChatChoice(each, self._tokenizer) for each in _samples(first, body.n)]

    def _options(self, body: Body, default_tokens: int | None = None) -> dict[str, Any]:
        settings = self._settings
        if not settings.any_name and body.model not in (None, settings.name):
            raise unknown_model(body.model, settings)
        loops = body.loops or self.loops
        if loops > self.max_loops:
            raise ApiError(400, f"loops is at most {self.max_loops} on this server, not {loops!r:.40}", "loops")
        given = body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if body.max_completion_tokens:
            given["max_tokens"] = body.max_completion_tokens
        if body.top_p == 0:
            given |= {"top_p": 1, "top_k": 1}
        if body.logit_bias:
            given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
        if body.response_format:
            given["response_format"] = body.response_format.model_dump(by_alias=True)
        # A limit that the client did not ask for shrinks to fit.
        return {"max_tokens": default_tokens, "cap_tokens": "max_tokens" not in given} | settings.defaults | given


def prompts_of(body: CompletionBody) -> list[Any]:
    prompt = body.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = [prompt] if is_one else [*prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(400, f"{len(prompts)} prompts times n={body.n} is over the limit of {MAX_CHOICES}", "prompt")
    return prompts


def unknown_model(name: str | None, settings: Settings) -> ApiError:
    return ApiError(404, f"this server has the model {settings.name!r}, not {name!r:.80}", "model", "model_not_found")


def _samples(first: Transcript, count: int) -> list[Transcript]:
    return [first, *map(first.sibling, range(1, count))]


def _check_totals(firsts: list[Transcript], samples: int) -> None:
    if samples * sum(each.result.prompt_tokens for each in firsts) > MAX_PROMPT_TOKENS:
        raise ApiError(400, f"the prompts times n are over the limit of {MAX_PROMPT_TOKENS:,} tokens", "n")
    if samples * sum(map(count_logprobs, firsts)) > MAX_LOGPROBS:
        advice = "lower max_tokens, n or logprobs, or send fewer prompts at once"
        raise ApiError(400, f"the answer could hold over {MAX_LOGPROBS:,} log probabilities; {advice}", "logprobs")
