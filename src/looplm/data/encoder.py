"""Turns text and completions into the tokens that `generate` will give the model."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from looplm.checkpoint.generation import GENERATION_CONFIG, generation_settings, stop_ids
from looplm.data.documents import Text
from looplm.data.ids import Ids
from looplm.text import TOKENIZER_FILES, Tokenizer
from looplm.util.errors import LooplmError

NO_LOSS = -100

_ANCHORS = ("\n", "\x01")  # characters that SentencePiece vocabularies do not merge with what follows


class Run(NamedTuple):
    """Tokens that attend to each other. Each but the first is a target if it is `learned`."""

    tokens: np.ndarray
    learned: np.ndarray | None = None  # None for all

    @property
    def length(self) -> int:
        """The positions that it takes in a row: its last token is only a target."""
        return len(self.tokens) - 1

    @property
    def targets(self) -> np.ndarray:
        targets = self.tokens[1:].astype(np.int64)
        return targets if self.learned is None else np.where(self.learned[1:], targets, NO_LOSS)


class Encoder(Tokenizer):
    """A tokenizer that also knows what stands between documents, and at which tokens its model stops."""

    stop_ids: frozenset[int]
    end_id: int  # of a text
    prefix_lm: bool  # its model reads each prompt both ways
    fingerprint: str
    plain: bool  # it has only the usual files, adds nothing before a text, and stops at the ids that they name

    @classmethod
    def from_companions(cls, companions: Mapping[str, bytes], prefix_lm: bool = False) -> Encoder:
        self = cls.from_files(dict(companions))
        if not isinstance(self, Encoder):
            raise LooplmError("data needs a tokenizer, and this model has no tokenizer.json")
        self.prefix_lm = prefix_lm
        settings = generation_settings(companions)
        self.stop_ids = frozenset(stop_ids(self, settings))
        if not self.stop_ids:
            raise LooplmError("this tokenizer has no eos_token, which must stand between documents")
        # A chat model often names its end of turn as eos. Its end of text is the older token, with the lower id.
        text_ends = self.stop_ids - (self.end_of_turn_ids - self.eos_ids)
        self.end_id = min(text_ends or self.stop_ids)

        other_files = sorted(companions.keys() - {*TOKENIZER_FILES, GENERATION_CONFIG})
        hashes = [hashlib.sha256(companions.get(name, b"")).hexdigest() for name in (*TOKENIZER_FILES, *other_files)]
        self.fingerprint = repr((hashes, sorted(self.stop_ids))) + (" prefix_lm" if prefix_lm else "")
        named_stops = self.eos_ids | set(np.ravel(settings.get("eos_token_id") or []).tolist())
        stops_as_named = self.stop_ids == named_stops and self.end_id == min(named_stops)
        self.plain = stops_as_named and not (self.prefix_ids or self._anchor or other_files)
        return self

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.size < 60_000 else np.uint32)  # ids may have gaps

    @cached_property
    def id_limit(self) -> int:
        return 1 + max(self.backend.get_vocab().values())

    @property
    def opening_id(self) -> int:
        """What the first token of a document follows."""
        return self.prefix_ids[0] if self.prefix_ids else self.end_id

    def separator(self, first: bool) -> list[int]:
        """What stands before a document: the end of the last one, and BOS where the tokenizer has it."""
        if not self.prefix_ids or self.prefix_ids == [self.end_id]:
            return [self.end_id]
        return self.prefix_ids if first else [self.end_id, *self.prefix_ids]

    def count_bytes(self, targets: np.ndarray) -> int:
        """Of the text that the targets stand for."""
        tokens, counts = np.unique(targets[targets != NO_LOSS], return_counts=True)
        return sum(
            len(self.visible_bytes(token)) * count
            for token, count in zip(tokens.tolist(), counts.tolist(), strict=True)
        )

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_pieces(self, pieces: Sequence[Text]) -> list[list[int]]:
        """The tokens that the pieces have in their whole documents."""
        anchors = ["" if piece.opens else self._anchor for piece in pieces]
        return self._encode_after(anchors, [piece.text for piece in pieces])

    def without_separators(self, piece: Text | Ids, ids: list[int]) -> list[int]:
        """A text that a template or another tool has made may spell its own BOS and end, and must not get two."""
        if piece.opens:
            ids = _without_prefix(ids, self.prefix_ids or [self.end_id])
        if piece.closes and ids[-1:] == [self.end_id]:
            ids = ids[:-1]
        return ids

    def completions(self, pairs: Sequence[tuple[str, str]]) -> list[Run]:
        """A prompt is encoded by itself, as it will be when the model has to complete it."""
        prompts = self.encode_all([prompt for prompt, _ in pairs])
        anchors = [self._anchor_after(prompt) for prompt in prompts]
        completions = self._encode_after(anchors, [completion for _, completion in pairs])
        runs = []
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt = self.prefix_ids + _without_prefix(prompt, self.prefix_ids) or [self.end_id]
            if not completion or completion[-1] not in self.stop_ids:
                completion.append(self.end_id)
            tokens = np.fromiter(prompt + completion, np.int64)
            runs.append(Run(tokens, np.arange(len(tokens)) >= len(prompt)))
        return runs

    def _encode_after(self, anchors: list[str], texts: list[str]) -> list[list[int]]:
        """Some tokenizers put a space before every text. A text that goes on from another must not get one.

        So it is encoded after an anchor, which takes that space, and whose tokens are then taken off.
        """
        distinct = [anchor for anchor in set(anchors) if anchor]
        if not distinct:
            return self.encode_all(texts)
        anchor_ids = dict(zip(distinct, self.encode_all(distinct), strict=True))
        joined = self.encode_all([anchor + text for anchor, text in zip(anchors, texts, strict=True)])
        encoded = []
        for anchor, text, ids in zip(anchors, texts, joined, strict=True):
            start = anchor_ids.get(anchor, [])
            if ids[: len(start)] == start:
                encoded.append(ids[len(start) :])
            else:  # the anchor merged with the text
                encoded += self._encode_after([_ANCHORS[-1] if anchor != _ANCHORS[-1] else ""], [text])
        return encoded

    @cached_property
    def _anchor(self) -> str:
        """Empty where a word has the same tokens at the start of a text as further on."""
        for anchor in _ANCHORS:
            alone, start, joined = self.encode_all(["a", anchor, anchor + "a"])
            if start and joined[: len(start)] == start:
                return "" if joined[len(start) :] == alone else anchor
        return ""

    def _anchor_after(self, prompt: list[int]) -> str:
        """After an added token, some tokenizers start afresh, so that token is its own anchor."""
        if not prompt or not self._anchor:
            return ""
        return self._added_tokens.get(prompt[-1], self._anchor)

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
        return {token_id: token.content for token_id, token in self.backend.get_added_tokens_decoder().items()}


def _without_prefix(ids: list[int], prefix: list[int]) -> list[int]:
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids
