"""Gives a model another chat template. It is saved with the model, which so chats in the form that it was taught."""

import json
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path, PurePosixPath

from looplm.checkpoint.generation import GENERATION_CONFIG, generation_settings, stop_ids
from looplm.checkpoint.opening import open_source
from looplm.data.vocabulary import CHATML
from looplm.text import Tokenizer
from looplm.text.template import ChatTemplate
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import read_json, read_text

_FILE = "chat_template.jinja"
_CONFIG = "tokenizer_config.json"
_OTHER_FILES = ("chat_template.json", "additional_chat_templates/*")
_TEXT_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")
_TAG = re.compile(r"<\|\w+\|>|<(?:start|end)_of_\w+>|\[/?INST\]")  # as special tokens are spelled
_NO_TOKENS = {"bos_token": "", "eos_token": ""}
_SYSTEM = {"role": "system", "content": "Be brief."}
_PROBE = [{"role": "user", "content": "What is first?"}, {"role": "assistant", "content": "This is second."}]


def read_template(given: str) -> str:
    """`given` is "chatml", a file, a MODEL, or the Jinja itself."""
    if given.lower() == "chatml":
        return CHATML
    if "{{" in given or "{%" in given:
        return given
    path = Path(os.path.expanduser(given))
    template: object
    if path.suffix.lower() == ".json":
        template = read_json(path).get("chat_template")
    elif path.suffix.lower() in _TEXT_SUFFIXES or (path.is_file() and path.suffix.lower() != ".gguf"):
        template = read_text(path)
    else:
        tokenizer = Tokenizer.from_files(open_source(given).companions)
        template = tokenizer and tokenizer.files.templates.get("default")
    if not isinstance(template, str) or not template.strip():
        raise LooplmError(f"--chat-template {given} has no chat template")
    return template


def tags_in(template: str) -> list[str]:
    """What a new tokenizer should have as special tokens. Some are put together only as the template runs."""
    written = ""
    for messages in (_PROBE, [_SYSTEM, *_PROBE]):
        with suppress(LooplmError):  # `with_template` says what is wrong
            written += ChatTemplate({"default": template}, _NO_TOKENS).render(messages, {})
    return _tags(template + written)


def _tags(text: str) -> list[str]:
    return list(dict.fromkeys(_TAG.findall(text)))


def with_template(companions: dict[str, bytes], template: str) -> dict[str, bytes]:
    """Other programs stop only at the ids that the generation config lists, so the end of turn joins them."""
    kept = {name: data for name, data in companions.items() if not any(map(PurePosixPath(name).match, _OTHER_FILES))}
    kept[_FILE] = template.encode()
    tokenizer = Tokenizer.from_files(kept)
    assert tokenizer
    _check(tokenizer)
    if _CONFIG in kept:
        config = json.loads(kept[_CONFIG])
        config.pop("chat_template", None)
        kept[_CONFIG] = json.dumps(config, indent=2).encode()
    settings = generation_settings(kept)
    settings["eos_token_id"] = sorted(stop_ids(tokenizer, settings))
    return kept | {GENERATION_CONFIG: json.dumps(settings, indent=2).encode()}


def _check(tokenizer: Tokenizer) -> None:
    try:
        text = tokenizer.render_chat(_PROBE, add_generation_prompt=False)
    except LooplmError as error:
        raise LooplmError(f"--chat-template: {error}") from None
    if not all(message["content"] in text for message in _PROBE):
        raise LooplmError("--chat-template does not write the content of its `messages`")
    unknown = [tag for tag in _tags(text) if tokenizer.backend.token_to_id(tag) is None]
    if unknown:
        message = f"the tokenizer has no token for the chat template's {', '.join(unknown)}, which will be plain text"
        warnings.warn(message, LooplmWarning, 2)
