"""Turns a request for completions into its choices."""

from typing import Any

from looplm.llm.results import Transcript
from looplm.serve.completions.bodies import ChatBody, ChoicesBody, CompletionBody
from looplm.serve.completions.choices import ChatChoice, Choice, TextChoice
from looplm.serve.completions.reply import ChoicesReply
from looplm.serve.errors import ApiError
from looplm.serve.reply import count_logprobs
from looplm.serve.translator import Chat, Translator

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_LOGPROBS = 4_000_000  # in one answer; each takes some 150 bytes until it is sent
MAX_PROMPT_TOKENS = 4_000_000  # over all the choices of one request
_CHAT_OPTIONS = {
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
}


def prepare_completion(body: CompletionBody, translator: Translator) -> ChoicesReply:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is supported only when it equals n", "best_of")
    if body.max_tokens == 0 and not body.echo:
        raise ApiError(400, "max_tokens may be 0 only with echo", "max_tokens")
    options = translator.options(body, _own_options(body), COMPLETION_TOKENS)
    options["logprobs"] = body.logprobs
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        options["prompt_logprobs"] = body.logprobs or 0
    tokenizer = translator.tokenizer
    firsts: list[Transcript] = []
    choices: list[Choice] = []
    for prompt in body.prompts:
        firsts.append(translator.llm.prepare(prompt, **options))
        _check_totals(firsts, body.n)
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        choices += [TextChoice(each, tokenizer, text, body.echo) for each in _samples(firsts[-1], body.n)]
    return ChoicesReply(body, translator.name, choices)


def prepare_chat_completion(body: ChatBody, translator: Translator) -> ChoicesReply:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    options = _own_options(body) | body.model_dump(include=_CHAT_OPTIONS)
    options["tools"] = body.tools
    options["logprobs"] = body.top_logprobs if body.logprobs else None
    first = translator.chat(body, Chat([message.for_template() for message in body.messages], options))
    _check_totals([first], body.n)
    choices = [ChatChoice(each, translator.tokenizer) for each in _samples(first, body.n)]
    return ChoicesReply(body, translator.name, choices)


def _own_options(body: ChoicesBody) -> dict[str, Any]:
    response_format = body.response_format.model_dump(by_alias=True) if body.response_format else None
    return {"max_tokens": body.max_completion_tokens, "response_format": response_format}


def _samples(first: Transcript, count: int) -> list[Transcript]:
    return [first, *map(first.sibling, range(1, count))]


def _check_totals(firsts: list[Transcript], samples: int) -> None:
    if samples * sum(each.result.prompt_tokens for each in firsts) > MAX_PROMPT_TOKENS:
        raise ApiError(400, f"the prompts times n are over the limit of {MAX_PROMPT_TOKENS:,} tokens", "n")
    if samples * sum(map(count_logprobs, firsts)) > MAX_LOGPROBS:
        advice = "lower max_tokens, n or logprobs, or send fewer prompts at once"
        raise ApiError(400, f"the answer could hold over {MAX_LOGPROBS:,} log probabilities; {advice}", "logprobs")
