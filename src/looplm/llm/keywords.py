"""The options of a request as keyword arguments, for editors and type checkers. `options.py` checks their values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from looplm.engine import Constraint
from looplm.llm.options import ReasoningEffort


class GenerateKeywords(TypedDict, total=False):
    """None counts as left out."""

    max_tokens: int | None
    cap_tokens: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    sample: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    constraint: Constraint | None
    response_format: Mapping[str, Any] | None
    loops: int | None
    exit_threshold: float | None
    contrast: float | None
    adaptive_contrast: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    score_from: int | None
    cache_salt: str | None


class ChatKeywords(GenerateKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: ReasoningEffort | None
    enable_thinking: bool | None
    append_system: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | str | None
    template_options: Mapping[str, Any] | None
