"""llama.cpp with its n-gram lookup, and at a long context."""

import ctypes
from itertools import product, takewhile
from time import perf_counter

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.llama_cpp_peer import LlamaCpp

_NGRAM_SIZES, _DRAFT_LENGTHS = (2, 4), (1, 2, 3, 7, 11)


class LlamaCppCases(LlamaCpp):
    def lookup_speed(self, prompt: list[int], answer: list[int]) -> float:
        """Tokens a second on a given answer, at the lookup's best settings for that very answer."""
        self._skip_to(len(prompt), len(answer) + max(_DRAFT_LENGTHS), flash=False)
        seconds = {rows: min(self._pass(len(prompt), rows) for _ in range(2)) for rows in (1, 2, 3, 4, 8, 12)}
        plans = [_lookup_passes(prompt, answer, *setting) for setting in product(_NGRAM_SIZES, _DRAFT_LENGTHS)]
        best = min(plans, key=lambda plan: np.interp([n for _, n in plan], *zip(*seconds.items(), strict=True)).sum())
        return (len(answer) - 1) / sum(self._pass(position, rows) for position, rows in best)

    def plain_speed(self, context: int, steps: int, flash: bool) -> float:
        self._skip_to(context, steps, flash)
        self._pass(context, 1)
        return steps / sum(self._pass(context + step, 1) for step in range(steps))

    def _pass(self, position: int, rows: int) -> float:
        """Seconds for `rows` tokens from `position` on, each with its logits."""
        batch = llama_cpp.llama_batch_init(rows, 0, 1)
        batch.n_tokens = rows
        for row in range(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = 7 + row, position + row, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        began = perf_counter()
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)
        status = llama_cpp.llama_decode(self.context, batch)
        llama_cpp.llama_synchronize(self.context)
        seconds = perf_counter() - began
        llama_cpp.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode failed with status {status}")
        return seconds

    def _skip_to(self, tokens: int, more: int, flash: bool) -> None:
        """A cache of so many tokens, with no prefill: a callback ends each graph at its first node."""
        settings = self._settings(tokens + more, flash)
        skipping = type(settings).from_buffer_copy(settings)
        skipping.cb_eval = stop = llama_cpp.ggml_backend_sched_eval_callback(lambda _node, asking, _data: asking)
        self._open(skipping)
        self._decode([7] * tokens)
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self.context, 0))()
        llama_cpp.llama_state_seq_get_data(self.context, state, len(state), 0)
        self._open(settings)  # a callback would slow the timed passes
        del stop
        assert llama_cpp.llama_state_seq_set_data(self.context, state, len(state), 0)
        assert llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self.context), 0) == tokens - 1


def _lookup_passes(prompt: list[int], answer: list[int], ngram: int, length: int) -> list[tuple[int, int]]:
    """(position, rows) of each pass that the lookup makes to write `answer`."""
    text, known, passes = np.array(prompt + answer), len(prompt) + 1, []
    while known < len(text):
        guesses = LlamaPromptLookupDecoding(ngram, length)(text[:known])[: len(text) - known - 1]
        passes.append((known - 1, 1 + len(guesses)))
        known += 1 + len(list(takewhile(bool, guesses == text[known : known + len(guesses)])))
    return passes
