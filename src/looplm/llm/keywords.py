"""The options of a request as keyword arguments, for editors and type checkers. `options.py` checks their values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from looplm.engine import Constraint
from looplm.llm.options import ReasoningEffort


class GenerateKeywords(TypedDict, total=False):
    """None counts as left out. Those with no comment are options of the commands too, whose help describes them."""

    max_tokens: int | None
    cap_tokens: bool | None  # lower a max_tokens that does not fit, and do not refuse it
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    sample: int | None  # tells apart the samples of one seed
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None  # as in OpenAI's API
    constraint: Constraint | None  # a `looplm.engine.sequence.Constraint`, which limits each next token
    response_format: Mapping[str, Any] | None  # as in OpenAI's API
    loops: int | None
    exit_threshold: float | None
    contrast: float | None
    adaptive_contrast: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None  # as logprobs, for the prompt; max_tokens may then be 0
    score_from: int | None  # the first position that it scores: by default 1
    cache_salt: str | None  # only requests with the same salt share prefixes


class ChatKeywords(GenerateKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None  # as in OpenAI's API
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None  # likewise
    parallel_tool_calls: bool | None  # likewise
    reasoning_effort: ReasoningEffort | None  # for the template; none turns thinking off
    enable_thinking: bool | None
    append_system: bool | None  # keep the template's own system message before yours
    add_generation_prompt: bool | None  # as in transformers
    continue_final_message: bool | str | None  # go on with the last message, and return only the new text
    template_options: Mapping[str, Any] | None  # the template's other variables
