"""Fields of other servers and protocols that would change the answer, where a body does not list them.

Front ends send many of them with every request, switched off. So each is taken at its neutral values, and at no other.
"""

from typing import Any

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # Samplers
    **dict.fromkeys(["typical_p", "typ_p", "typical", "tfs", "tfs_z", "repeat_penalty", "length_penalty"], (1,)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "top_a", "dynatemp_range", "xtc_probability"], (0,)),
    **dict.fromkeys(["dry_multiplier", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "smoothing_factor"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "min_tokens", "use_beam_search"], (0,)),
    **dict.fromkeys(["n", "best_of", "num_beams"], (1,)),
    "top_n_sigma": (-1, 0),
    "n_predict": (-1,),
    # Constraints
    **dict.fromkeys(["grammar", "guided_grammar", "guided_regex", "guided_json", "guided_choice"], ("",)),
    **dict.fromkeys(["json_schema", "structured_outputs"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "stop_sequences", "lora"], ([],)),
    "response_format": ({"type": "text"},),
    # What the model is shown, and what comes back
    **dict.fromkeys(["chat_template", "suffix", "prompt", "system", "instructions"], ("",)),
    **dict.fromkeys(["tools", "functions", "mcp_servers", "documents"], ([],)),
    **dict.fromkeys(["audio", "web_search_options", "moderation", "container", "compaction"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs", "reasoning_effort", "max_output_tokens"], ()),
    **dict.fromkeys(["echo", "logprobs", "top_logprobs", "include_stop_str_in_output", "background"], (0,)),
    "function_call": ("none", "auto"),
    "skip_special_tokens": (True,),
    # State on the server
    **dict.fromkeys(["previous_response_id", "conversation", "thread"], ()),
}
_WHOLE_CONVERSATION = "this server keeps no conversations, so send all of it with each request"
_ADVICE = {
    "previous_response_id": _WHOLE_CONVERSATION,
    "conversation": _WHOLE_CONVERSATION,
    "thread": _WHOLE_CONVERSATION,
    "functions": "use tools",
    "repeat_penalty": "use repetition_penalty",
}


def is_known(name: str) -> bool:
    return name in _NEUTRAL_VALUES


def refusal(name: str, value: Any) -> str | None:
    """Why a field that a body does not list cannot be passed over, or None if it can."""
    if not is_known(name) or value in _NEUTRAL_VALUES[name]:
        return None
    advice = f": {_ADVICE[name]}" if name in _ADVICE else ""
    return f"{name} is not supported{advice}"
