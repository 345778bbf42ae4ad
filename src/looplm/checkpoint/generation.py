"""A model's generation config: how it samples by default, and at which tokens it stops."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from looplm.text import Tokenizer
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.jsons import parse_json

GENERATION_CONFIG = "generation_config.json"
CHAT_SAMPLING = "chat_sampling"  # our own key: the family's published settings, kept so that they survive a save
TRAINED_CONTEXT = "trained_context"  # our own too: the longest rows in training, or the cells of a grid
GRID_RULES = "grid_rules"  # "sudoku", for a model that was trained in place on those

_FILTERS = ("top_k", "top_p", "min_p")
_SAMPLING_KEYS = {"do_sample", "temperature", *_FILTERS}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_GENERATION_KEYS = _SAMPLING_KEYS | {"eos_token_id", "suppress_tokens", "bad_words_ids", *_PENALTIES}
_BANNED = -100.0  # as a logit's bias
_NOT_APPLIED = {  # with the value that does nothing
    "num_beams": 1,
    "typical_p": 1,
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias"]),
}
_MARKER = re.compile(r"<.+>|\[.+\]|\s*\n\s*")  # such as <|end|>, [EOS] or a line's end


def gather_settings(own: dict[str, Any] | None, config: dict[str, Any], published: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `own` generation config, or without one those keys of its config. Stop tokens come from both."""
    if own is None:
        own = {key: value for key, value in config.items() if key in _GENERATION_KEYS}
    settings = {key: value for key, value in own.items() if value is not None}
    settings["eos_token_id"] = sorted({*_listed_stops(own), *_listed_stops(config)})
    if published and not settings.keys() & _SAMPLING_KEYS:
        settings.setdefault(CHAT_SAMPLING, published)
    return settings


def generation_settings(companions: Mapping[str, bytes]) -> dict[str, Any]:
    """The generation config among a model's companions."""
    try:
        settings = parse_json(companions.get(GENERATION_CONFIG, b"{}"))
    except ValueError as error:
        raise LooplmError(f"cannot read {GENERATION_CONFIG}: {error}") from error
    if not isinstance(settings, dict):
        raise LooplmError(f"cannot read {GENERATION_CONFIG}: it is not a JSON object")
    return settings


def default_options(settings: dict[str, Any], chat: bool = False, vocab_size: int = 1 << 32) -> dict[str, Any]:
    """A generation config, in the names that `LLM.generate` takes."""
    for key, neutral in _NOT_APPLIED.items():
        if settings.get(key) and settings[key] != neutral:
            _name_unapplied(key)
    published = settings.get(CHAT_SAMPLING)
    if chat and isinstance(published, dict) and not settings.keys() & _SAMPLING_KEYS:
        settings = settings | published
    options = {key: settings[key] for key in (*_FILTERS, *_PENALTIES) if key in settings}
    if settings.get("stop_strings"):
        options["stop"] = settings["stop_strings"]
    banned = [token for token in _banned_tokens(settings) if 0 <= token < vocab_size]
    if banned:
        options["logit_bias"] = dict.fromkeys(banned, _BANNED)
    samples = settings.get("do_sample", "temperature" in settings)
    options["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
    if options.get("top_p") == 0:  # transformers then keeps the likeliest token alone
        options |= {"top_p": 1, "temperature": 0.0}
    return options


def _banned_tokens(settings: dict[str, Any]) -> list[int]:
    """As in transformers, a bad word never bans the end of text."""
    suppressed = settings.get("suppress_tokens") or []
    words = settings.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(map(_is_token_list, [suppressed, *words])):
        raise LooplmError(f"{GENERATION_CONFIG}: suppress_tokens and each of bad_words_ids must be a list of token ids")
    if any(len(word) > 1 for word in words):
        _name_unapplied("bad_words_ids of several tokens")
    stops = _listed_stops(settings)
    return suppressed + [word[0] for word in words if len(word) == 1 and word[0] not in stops]


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _name_unapplied(setting: str) -> None:
    warnings.warn(f"{GENERATION_CONFIG} sets {setting}, which looplm does not apply", LooplmWarning, stacklevel=1)


def stop_ids(tokenizer: Tokenizer | None, settings: dict[str, Any]) -> frozenset[int]:
    """The tokens that end an answer: the configs', the tokenizer's end of text, and the template's end of turn.

    A config often keeps the id of the model or the class that it was copied from. To this tokenizer that is a piece of
    an ordinary word, and it is dropped, unless the tokenizer has no end of text to put in its place.
    """
    listed = _listed_stops(settings)
    if tokenizer is None:
        return frozenset(listed)
    if tokenizer.eos_ids:
        listed = [token for token in listed if _can_end_text(tokenizer, token)]
    return tokenizer.eos_ids.union(listed, tokenizer.end_of_turn_ids)


def _listed_stops(settings: dict[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    listed = given if isinstance(given, list) else [given]
    tokens: list[Any] = [token for token in listed if token is not None]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
        raise LooplmError(f"eos_token_id must be a token id or a list of them, not {given!r:.60}")
    return [int(token) for token in tokens if 0 <= token < 1 << 32]  # some configs write -1 for none


def _can_end_text(tokenizer: Tokenizer, token: int) -> bool:
    is_added = token in tokenizer.files.backend.get_added_tokens_decoder()
    return is_added or _MARKER.fullmatch(tokenizer.decode([token])) is not None
