"""Reads a checkpoint's tokenizer files, with the precedence that transformers gives them."""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from looplm.util.errors import LooplmError
from looplm.util.files import read_json, read_text, reading

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


class TokenizerFiles(NamedTuple):
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # "eos_token" -> its spelling
    templates: dict[str, str]  # "default" or "tool_use" -> Jinja source


def read_tokenizer_files(folder: Path) -> TokenizerFiles | None:
    backend_path, config_path, map_path, template_path = (folder / name for name in TOKENIZER_FILES)
    if not backend_path.exists():
        return None
    backend = _read_tokenizer(backend_path)
    backend.no_truncation()
    backend.no_padding()
    # As in transformers, add_bos_token has no effect: the post-processor in tokenizer.json decides.
    config = read_json(config_path) if config_path.exists() else {}
    if "added_tokens_decoder" not in config and map_path.exists():  # which replaced the map
        config |= read_json(map_path)
    template = (template_path.exists() and read_text(template_path)) or config.get("chat_template") or []
    try:
        named_tokens = _add_configured_tokens(backend, config)
        templates = {"default": template} if isinstance(template, str) else _named_templates(template)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        paths = " or ".join(str(path) for path in (config_path, map_path) if path.exists())
        raise LooplmError(f"{paths} has a malformed token or chat template entry: {error!r}") from error
    return TokenizerFiles(backend, named_tokens, templates)


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    with reading(path):
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))


def _named_templates(entries: Any) -> dict[str, str]:
    return entries if isinstance(entries, dict) else {entry["name"]: entry["template"] for entry in entries}


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """Adds the tokens that the config lists, and returns the spellings of those it names."""
    named = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(unnamed, dict):
        named, unnamed = named | unnamed, []
    spellings = {name: _added_token(entry).content for name, entry in named.items()}

    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokens = {token.content: token for _, token in sorted(backend.get_added_tokens_decoder().items())}
    tokens |= {entry["content"]: _added_token(entry, special=False) for _, entry in listed}
    for token in map(_added_token, [*named.values(), *unnamed]):
        tokens.setdefault(token.content, token)
    for spelling in spellings.values():
        tokens[spelling].special = True
    backend.add_tokens(list(tokens.values()))
    return spellings


def _added_token(entry: str | dict[str, Any], special: bool = True) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else {key: entry[key] for key in entry if key != "__type"}
    return AddedToken(**{"special": special, **fields})
