"""Small tokenizers in the layouts that real checkpoints use, each beside transformers' reading of the same folder."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from looplm.text import Tokenizer

TEMPLATE = """\
{% for message in messages %}
    {% set content = message.content %}
    {% if message.role == 'assistant' and '</think>' in content %}
        {% set content = content.split('</think>')[-1].lstrip('\\n') %}
    {% endif %}
{{ bos_token if loop.first else '<|im_start|>' }}{{ message.role }}
{{ content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
    {% if enable_thinking %}
<think>
    {% elif enable_thinking is false %}
<think>

</think>

    {% endif %}
{% endif %}
"""
CONFIG = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}


class Pair(NamedTuple):
    ours: Tokenizer
    oracle: Any


def sentencepiece(layout):
    """BPE with byte fallback and a BOS post-processor. The think tags are not special, as in Nanbeige."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁a", "b"), ("▁", "▁"), ("e", "r"), ("\n", "\n"), (".", "\n")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁\n.<>|_/abcdefghijklmnopqrstuvwxyzé"]
    vocab = {piece: index for index, piece in enumerate(pieces + [left + right for left, right in merges])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if layout == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=layout, split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(["<unk>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    bos = ("<|im_start|>", backend.token_to_id("<|im_start|>"))
    backend.post_processor = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[bos])
    return backend


def write_folder(folder, layout, config):
    if layout == "byte-level":  # its think tags are special, as in Ouro
        shutil.copy(Path(__file__).parents[1] / "fixtures/trained-ouro/tokenizer.json", folder)
    else:
        sentencepiece(layout).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(CONFIG | config, indent=1))
    return folder


@pytest.fixture(scope="session")
def write_tokenizer():
    return write_folder


@pytest.fixture
def make_folder(tmp_path):
    return lambda layout="first", **config: write_folder(tmp_path, layout, config)


@pytest.fixture(scope="session")
def load_pair():
    from transformers import PreTrainedTokenizerFast

    return lambda folder: Pair(Tokenizer.from_folder(folder), PreTrainedTokenizerFast.from_pretrained(folder))


@pytest.fixture(scope="session", params=["byte-level", "first", "always", "prepend"])
def pair(request, tmp_path_factory, load_pair):
    return load_pair(write_folder(tmp_path_factory.mktemp("tokenizer"), request.param, {}))


@pytest.fixture(scope="session", params=["byte-level", "prepend"])
def tool_pair(request, tmp_path_factory, load_pair):
    """With the tool template. The call tags are special tokens in one layout, and plain added ones in the other."""
    special = request.param == "byte-level"
    tags = ("<tool_call>", "</tool_call>")
    config = {
        "chat_template": (Path(__file__).parents[1] / "fixtures/tool_template.jinja").read_text(),
        "added_tokens_decoder": {
            str(9000 + index): {"content": tag, "special": special, "normalized": False}
            for index, tag in enumerate(tags)
        },
    }
    return load_pair(write_folder(tmp_path_factory.mktemp("tools"), request.param, config))
