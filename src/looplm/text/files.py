"""Reads a checkpoint's tokenizer files, with the precedence that transformers gives them."""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from looplm.text.vocab_and_merges import VOCAB_AND_MERGES, add_bos, read_vocab_and_merges
from looplm.util.errors import LooplmError
from looplm.util.files import read_json, read_text, reading

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_PATTERNS = (*TOKENIZER_FILES, "added_tokens.json", "chat_template.json", _NAMED_TEMPLATES)

# The special tokens that transformers gives a `tokenizer_class` whose config does not name them.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GPT2Tokenizer": dict.fromkeys(["unk_token", "bos_token", "eos_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(["unk_token", "eos_token", "pad_token"], "<|endoftext|>"),
}
_SENTENCEPIECE_CLASS = "LlamaTokenizer"


class TokenizerFiles(NamedTuple):
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # "eos_token" -> its spelling
    templates: dict[str, str]  # "default" or "tool_use" -> Jinja source


def read_tokenizer_files(folder: Path) -> TokenizerFiles | None:
    backend_path = folder / "tokenizer.json"
    is_whole = backend_path.exists()
    if not is_whole and not all((folder / name).exists() for name in VOCAB_AND_MERGES):
        return None
    config = _optional_json(folder / "tokenizer_config.json")
    class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
    backend = _read_whole(backend_path) if is_whole else read_vocab_and_merges(folder, class_name, config)
    if backend is None:
        return None
    added_ids = {}
    if "added_tokens_decoder" not in config:  # which replaced these two files
        config |= _optional_json(folder / "special_tokens_map.json")
        added_ids = _optional_json(folder / "added_tokens.json")
    try:
        if is_whole:
            _apply_class(backend, class_name, config)
        else:
            config = _CLASS_TOKENS[class_name] | config
        named_tokens = _add_configured_tokens(backend, config, added_ids)
        # As in transformers, add_bos_token has no effect on a tokenizer.json, whose post-processor decides.
        if not is_whole and config.get("add_bos_token") and "bos_token" in named_tokens:
            add_bos(backend, named_tokens["bos_token"])
        templates = _template_files(folder) or _configured_templates(folder, config)
    except LooplmError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        settings = [folder / name for name in TOKENIZER_PATTERNS[1:] if name.endswith(".json")]
        paths = " or ".join(str(path) for path in settings if path.exists())
        raise LooplmError(f"{paths} has a malformed token or chat template entry: {error!r}") from error
    return TokenizerFiles(backend, named_tokens, templates)


def _read_whole(path: Path) -> tokenizers.Tokenizer:
    with reading(path):
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    return backend


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _template_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob(_NAMED_TEMPLATES)) if not path.name.startswith(".")}
    sources = {name: read_text(path) for name, path in paths.items() if path.exists()}
    return {name: source for name, source in sources.items() if source}


def _configured_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    entries = config.get("chat_template") or _optional_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(entries, str):
        return {"default": entries}
    templates = entries if isinstance(entries, dict) else {entry["name"]: entry["template"] for entry in entries}
    if not all(isinstance(source, str) for source in templates.values()):
        raise TypeError("a chat template must be a string")
    return templates


def _apply_class(backend: tokenizers.Tokenizer, name: str, config: dict[str, Any]) -> None:
    """Does to both what the class that the config names does in transformers."""
    for key, spelling in _CLASS_TOKENS.get(name, {}).items():
        if backend.token_to_id(spelling) is not None:
            config.setdefault(key, spelling)
    is_byte_level = "ByteLevel" in str(backend.pre_tokenizer) + str(backend.decoder)
    if name == _SENTENCEPIECE_CLASS and not is_byte_level and not config.get("auto_map"):
        _set_leading_spaces(backend, config)


def _set_leading_spaces(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """The config, not tokenizer.json, says whether a space goes before the text, and after each special token too."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if config.get("add_prefix_space") is not False:
        scheme = "always" if config.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)


def _add_configured_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], added_ids: dict[str, int]
) -> dict[str, str]:
    """Adds the tokens that the config lists, and returns the spellings of those it names."""
    named = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(unnamed, dict):
        named |= unnamed
        unnamed = []
    spellings = {name: _added_token(entry).content for name, entry in named.items()}
    special = {token.content: token for token in map(_added_token, [*named.values(), *unnamed])}

    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokens = {token.content: token for _, token in sorted(backend.get_added_tokens_decoder().items())}
    tokens |= {entry["content"]: _added_token(entry, special=False) for _, entry in listed}
    for spelling in sorted(added_ids, key=added_ids.__getitem__):
        tokens.setdefault(spelling, _added_token(spelling, special=spelling in special))
    for spelling, token in special.items():
        tokens.setdefault(spelling, token)
    for spelling in spellings.values():
        tokens[spelling].special = True
    backend.add_tokens(list(tokens.values()))
    return spellings


def _added_token(entry: str | dict[str, Any], special: bool = True) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else {key: entry[key] for key in entry if key != "__type"}
    return AddedToken(**{"special": special, **fields})
