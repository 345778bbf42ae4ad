"""The few words that a run ends with, to show what its model has learned."""

import os
import warnings

from looplm.data import NO_LOSS, Corpus
from looplm.util.errors import LooplmError, LooplmWarning
lazy from looplm.llm import LLM

_TEXT_PROMPT_TOKENS = 8
_SAMPLE_TOKENS = 64


def sample_text(folder: str | os.PathLike[str], corpus: Corpus, seed: int) -> str | None:
    """The saved model's continuation of the start of a text, or its answer to a prompt."""
    prompt = _prompt(corpus)
    max_tokens = min(_SAMPLE_TOKENS, corpus.train.context - len(prompt))
    try:
        llm = LLM(os.path.abspath(folder), device="cpu")  # so few tokens do not repay compiling for a card
        (result,) = llm.generate([prompt], max_tokens=max_tokens, seed=seed)
    except LooplmError as error:
        warnings.warn(f"the model is saved, but there is no sample: {error}", LooplmWarning, 2)
        return None
    return llm.tokenizer.decode(prompt + result.token_ids) if llm.tokenizer else None


def _prompt(corpus: Corpus) -> list[int]:
    """An example's prompt ends where its loss begins. Plain text has a loss from the start."""
    batch = (corpus.validation or corpus.head or corpus.train).rows(0, 1)
    first_target = int((batch.targets[0] != NO_LOSS).int().argmax())
    length = first_target + 1 if first_target else _TEXT_PROMPT_TOKENS
    return batch.ids[0, : min(length, corpus.train.context - 1)].tolist()
