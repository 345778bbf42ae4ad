"""The rules by which llama.cpp splits text before byte-level BPE. A file only names one."""

from typing import NamedTuple

DIGIT = "digit"  # each one alone
GPT2 = "gpt-2"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"  # llama.cpp knows the case of ASCII letters only
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Splitter(NamedTuple):
    splits: tuple[str, ...]  # in turn: DIGIT, GPT2 or a regular expression
    ignore_merges: bool = False  # for a word that is in the vocabulary whole
    adds_bos: bool = False  # unless the file says otherwise


SPLITTERS = {  # with all of llama.cpp's names for each. We write the first.
    Splitter((GPT2,)): ("gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4", "mpt", "olmo", "trillion"),
    Splitter((DIGIT, GPT2)): ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    Splitter((_WORDS % r"\p{N}",)): ("qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan"),
    Splitter((_WORDS % r"\p{N}{1,3}",), True, True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"),
    Splitter((_WORDS % r"\p{N}{1,3}",)): ("smaug-bpe", "dbrx"),
    Splitter((_CASED_WORDS,), True, True): ("tekken",),
}
