"""Trains a byte-level BPE tokenizer, with a chat template, on the data itself."""

import json
from collections.abc import Iterator, Mapping, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from looplm.data.ids import Ids
from looplm.data.records import texts_of
from looplm.data.sources import Files, Sources, open_sources
from looplm.tasks import Task
from looplm.util.errors import LooplmError

_END_OF_TEXT = "<|endoftext|>"
_END_OF_TURN = "<|im_end|>"
_SPECIAL_TOKENS = [_END_OF_TEXT, "<|im_start|>", _END_OF_TURN, "<think>", "</think>"]
MIN_VOCAB = 256 + len(_SPECIAL_TOKENS)
MAX_VOCAB = 1 << 20
_SAMPLE_CHARACTERS = 1 << 25  # more text hardly changes the merges
_SAMPLE_PROBLEMS = 256
_LONGEST_WORD = 256  # training is quadratic in a word's length

CHATML = (
    "{% if tools %}<|im_start|>system\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{% set f = call.function or call %}"
    "<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def train_tokenizer(sources: Sources, vocab_size: int, special_tokens: Sequence[str] = ()) -> dict[str, bytes]:
    """A model's `companions`, by file name. The same data gives the same bytes.

    Little or repetitive data gives fewer tokens than `vocab_size`: see `vocabulary_size`.
    `special_tokens` come beside the usual ones, as for another chat template.
    """
    special = list(dict.fromkeys([*_SPECIAL_TOKENS, *special_tokens]))
    fewest = MIN_VOCAB + len(special) - len(_SPECIAL_TOKENS)
    if not isinstance(vocab_size, int) or not fewest <= vocab_size <= MAX_VOCAB:
        raise LooplmError(f"a new tokenizer has from {fewest} to {MAX_VOCAB} tokens, not {vocab_size!r:.40}")
    opened = open_sources(sources)[0]
    texts = [text for source in opened for text in _sample(source, _SAMPLE_CHARACTERS // len(opened))]
    tokenizer = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.FixedLength(_LONGEST_WORD)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _END_OF_TEXT,
        "eos_token": _END_OF_TURN,
        "pad_token": _END_OF_TEXT,
        "chat_template": CHATML,
    }
    stops = [tokenizer.token_to_id(token) for token in (_END_OF_TEXT, _END_OF_TURN)]
    generation = {"eos_token_id": stops, "do_sample": True, "temperature": 0.7}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        "generation_config.json": json.dumps(generation, indent=2).encode(),
    }


def vocabulary_size(companions: Mapping[str, bytes]) -> int:
    """The rows that an embedding needs."""
    tokenizer = tokenizers.Tokenizer.from_str(companions["tokenizer.json"].decode("utf-8-sig"))
    return 1 + max(tokenizer.get_vocab().values())


def _sample(source: Files | Task, characters: int) -> Iterator[str]:
    """From the start of every file. What a small file leaves of its share goes to those after it."""
    if isinstance(source, Task):
        yield from (text for index in range(_SAMPLE_PROBLEMS) for text in source.problem("train", 0, index))
        return
    streams = source.streams()
    for index, stream in enumerate(streams):
        floor = characters - characters // (len(streams) - index)
        for record in stream:
            if isinstance(record, Ids):
                raise LooplmError(f"{source.name} holds token ids; give the --tokenizer that made them")
            texts = texts_of(record)
            yield from texts
            characters -= sum(map(len, texts))
            if characters <= floor:
                break
        streams[index] = iter(())  # closes its file
