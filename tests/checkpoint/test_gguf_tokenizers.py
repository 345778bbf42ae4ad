"""A GGUF file's tokenizer gives llama.cpp's ids."""

import gguf
import pytest
from export_support import with_turn_tokens
from gguf_support import TEXT, rewritten, with_tokenizer
from hypothesis import example, given
from hypothesis import strategies as st

from looplm import LooplmError
from looplm.checkpoint.generation import default_options
from looplm.checkpoint.gguf.splitting import SPLITTERS
from looplm.checkpoint.opening import open_source
from looplm.export import export

FRAGMENTS = [
    *TEXT.split(" "),
    *" \n\t\r'/",
    "  ",
    "    ",
    "</s>",
    "e\u0301",
    "\u00a0",
    "٣²",
    "McDONALD'S",
    "ÉCOLEs",
    "▁",
]
AWKWARD = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for kind in ("gpt2", "sentencepiece"):
        export(with_tokenizer(kind), "gguf", root / f"{kind}.gguf")
    return root


def every_merge(tokenizer):
    """A vocabulary that joins any two neighbours of the awkward texts, so that each wrong split shows."""
    spelled = "".join(piece for piece, _ in tokenizer.backend.pre_tokenizer.pre_tokenize_str("".join(FRAGMENTS)))
    letters = sorted(set(spelled))
    pairs = [(left, right) for left in letters for right in letters]
    singles = [token for token in tokenizer.backend.get_vocab() if len(token) == 1]
    tokens = ["<s>", "</s>", *sorted(singles), *(left + right for left, right in pairs)]
    return {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokens) - 2),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pairs],
    }


def their_tokenizer(llama_cpp, path):
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    return lambda text: peer.tokenize(text.encode(), add_bos=True, special=True)


def same_ids(llama_cpp, path):
    ours = open_source(path).tokenizer
    theirs = their_tokenizer(llama_cpp, path)

    @given(AWKWARD)
    @example(TEXT)
    @example("".join(FRAGMENTS))
    def check(text):
        assert ours.encode(text) == theirs(text)

    check()
    assert ours.decode(ours.encode(TEXT)[len(ours.prefix_ids) :]) == TEXT


@pytest.mark.parametrize("rule", [names[0] for names in SPLITTERS.values()])
def test_each_rule_splits_as_in_llama_cpp(llama_cpp, files, rule, tmp_path):
    changes = every_merge(open_source(files / "gpt2.gguf").tokenizer)
    size = len(changes["tokenizer.ggml.tokens"])
    changes |= {"tokenizer.ggml.pre": rule, "tokenizer.ggml.add_bos_token": None, "nanbeige.vocab_size": size}

    def larger(tensors):
        return {name: (data[[0] * size] if len(data) == 336 else data, kind) for name, (data, kind) in tensors.items()}

    same_ids(llama_cpp, rewritten(files / "gpt2.gguf", tmp_path / "a.gguf", changes, larger))


@pytest.mark.parametrize(
    "changes", [{}, {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}]
)
def test_sentencepiece_merges_are_rebuilt_from_the_scores(llama_cpp, files, changes, tmp_path):
    same_ids(llama_cpp, rewritten(files / "sentencepiece.gguf", tmp_path / "a.gguf", changes))


def test_phi_3s_tokens_swallow_the_white_space_after_them(llama_cpp, files, tmp_path):
    """Some of its files have Llama's architecture, and its template ends each such token with a new line."""
    vocab = open_source(files / "sentencepiece.gguf").tokenizer.backend.get_vocab()
    tokens = [*sorted(vocab, key=vocab.get), "<unk>", "<|endoftext|>", "<|user|>"]
    fields = gguf.GGUFReader(files / "sentencepiece.gguf").fields
    types = fields["tokenizer.ggml.token_type"].contents()
    spare = len(types) - len(tokens)
    changes = {
        "general.name": "Phi-3-mini",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in range(spare)],
        "tokenizer.ggml.token_type": types[: len(vocab)] + [3] * 3 + [5] * spare,
    }
    path = rewritten(files / "sentencepiece.gguf", tmp_path / "a.gguf", changes)
    text = "So<s> It<|user|>\nThe</s>\n<|endoftext|> again"
    assert open_source(path).tokenizer.encode(text) == their_tokenizer(llama_cpp, path)(text)


def test_templates_stop_tokens_and_sampling_defaults_are_kept(tmp_path):
    model = with_turn_tokens()
    model.companions["generation_config.json"] = b'{"temperature": 0.3, "top_k": 20, "repetition_penalty": 1.1}'
    export(model, "gguf", tmp_path / "a.gguf")
    ours, theirs = open_source(tmp_path / "a.gguf"), open_source(model)
    assert ours.tokenizer.files.templates == theirs.tokenizer.files.templates
    assert ours.tokenizer.backend.get_vocab() == theirs.tokenizer.backend.get_vocab()
    assert ours.stop_ids >= theirs.stop_ids >= {4096}
    assert default_options(ours.generation_config) == default_options(theirs.generation_config)
    spelled = [{"role": "user", "content": "<|over|> stays text"}]
    assert ours.tokenizer.encode_chat(spelled) == theirs.tokenizer.encode_chat(spelled)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "kimi-k2"}, "unknown rule 'kimi-k2'"),
        ({"pre": None}, "does not say how"),
        ({"model": "bert"}, "unknown tokenizer 'bert'"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"token_type": [1]}, "1 token types"),
    ],
)
def test_refusals(files, changes, cause, tmp_path):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(LooplmError, match=f"a.gguf: .*{cause}"):
        open_source(rewritten(files / "gpt2.gguf", tmp_path / "a.gguf", changes))
