"""The older way to store a byte-level BPE tokenizer: two files, and the name of a class that supplies the rest."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from looplm.util.files import read_json, read_text, reading

VOCAB_AND_MERGES = ("vocab.json", "merges.txt")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_vocab_and_merges(folder: Path, class_name: str, config: dict[str, Any]) -> Tokenizer | None:
    """Without its added tokens. None for a class whose way of splitting text we do not know."""
    if class_name not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        return None
    backend = Tokenizer(_read_model(folder))
    backend.decoder = decoders.ByteLevel()
    leading_space = bool(config.get("add_prefix_space"))
    if class_name == "GPT2Tokenizer":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=leading_space)
    else:
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), behavior="isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=leading_space, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return backend


def add_bos(backend: Tokenizer, spelling: str) -> None:
    bos = (spelling, backend.token_to_id(spelling))
    backend.post_processor = processors.TemplateProcessing(single=[spelling, "$A"], special_tokens=[bos])


def _read_model(folder: Path) -> models.BPE:
    vocab_path, merges_path = (folder / name for name in VOCAB_AND_MERGES)
    vocab = read_json(vocab_path)
    with reading(vocab_path):
        if not all(type(index) is int and 0 <= index < 1 << 32 for index in vocab.values()):
            raise ValueError("it must give each token a whole number as its id")
    lines = read_text(merges_path).splitlines()
    merges = []
    with reading(merges_path):
        for number, line in enumerate(lines, 1):
            pair = line.split()
            if not pair or line.startswith("#version"):
                continue
            if len(pair) != 2 or not all(token in vocab for token in (*pair, "".join(pair))):
                raise ValueError(f"line {number} does not merge two tokens of {vocab_path.name} into a third")
            merges.append((pair[0], pair[1]))
    return models.BPE(vocab, merges)
