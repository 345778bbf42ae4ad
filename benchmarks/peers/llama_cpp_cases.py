"""llama.cpp with its n-gram lookup, and at a long context."""

import ctypes
from itertools import product
from time import perf_counter

import llama_cpp
import numpy as np

from benchmarks.peers.llama_cpp_peer import LlamaCpp, decode, set_row

_NGRAM_SIZES = (1, 2, 3, 4, 6, 12)
_DRAFT_LENGTHS = (1, 2, 3, 7, 11)
_PASS_ROWS = (1, 2, 3, 4, 8, 12)


class LlamaCppCases(LlamaCpp):
    def speeds(self, prompt: list[int], answers: list[list[int]], steps: int) -> list[float]:
        """Tokens a second: plain, then for each answer with the lookup at its best settings for that very text.

        Those are worked out from the passes that the lookup would make, and the time of a pass of each size.
        """
        flash = max((False, True), key=lambda flash: self.plain_speed(len(prompt), max(2, steps // 16), flash))
        plain = self.plain_speed(len(prompt), steps, flash)
        if not answers:
            return [plain]
        times = [[self._pass(len(prompt), rows) for rows in _PASS_ROWS] for _ in range(3)]
        shares = np.median([np.divide(each, each[0]) for each in times], 0)  # of a plain pass, since bandwidth drifts

        def best(answer: list[int]) -> float:
            plans = [_lookup_passes(prompt, answer, *setting) for setting in product(_NGRAM_SIZES, _DRAFT_LENGTHS)]
            plans.append([1] * (len(answer) - 1))  # off, where every setting loses
            return plain * (len(answer) - 1) / min(np.interp(plan, _PASS_ROWS, shares).sum() for plan in plans)

        return [plain, *map(best, answers)]

    def plain_speed(self, context: int, steps: int, flash: bool) -> float:
        self._skip_to(context, max(steps, *_PASS_ROWS), flash)
        self._pass(context, 1)
        return steps / sum(self._pass(context + step, 1) for step in range(steps))

    def _pass(self, position: int, rows: int) -> float:
        """Seconds for `rows` tokens from `position` on, each with its logits."""
        batch = llama_cpp.llama_batch_init(rows, 0, 1)
        batch.n_tokens = rows
        for row in range(rows):
            set_row(batch, row, token=7 + row, position=position + row)
        began = perf_counter()
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)
        decode(self.context, batch)
        seconds = perf_counter() - began
        llama_cpp.llama_batch_free(batch)
        return seconds

    def _skip_to(self, tokens: int, more: int, flash: bool) -> None:
        """A cache of so many tokens, with no prefill: a callback ends each graph at its first node."""
        settings = self._settings(tokens + more, flash)
        skipping = type(settings).from_buffer_copy(settings)
        stop = llama_cpp.ggml_backend_sched_eval_callback(lambda _node, asking, _data: asking)
        skipping.cb_eval = stop
        self._open(skipping)
        self._decode([7] * tokens)
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self.context, 0))()
        llama_cpp.llama_state_seq_get_data(self.context, state, len(state), 0)
        self._open(settings)  # a callback would slow the timed passes
        del stop
        assert llama_cpp.llama_state_seq_set_data(self.context, state, len(state), 0)
        assert llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self.context), 0) == tokens - 1


def _lookup_passes(prompt: list[int], answer: list[int], ngram: int, length: int) -> list[int]:
    """The rows of each pass that writes `answer`. The guesses are what followed the last `ngram` tokens last time."""
    text = prompt + answer
    known = len(prompt) + 1
    passes = []
    while known < len(text):
        recent = text[known - ngram : known]
        earlier_ends = (end for end in range(known - 1, ngram - 1, -1) if text[end - ngram : end] == recent)
        guesses = text[next(earlier_ends, known) : known][: min(length, len(text) - known - 1)]
        passes.append(1 + len(guesses))
        for guess in guesses:
            if guess != text[known]:
                break
            known += 1
        known += 1
    return passes
