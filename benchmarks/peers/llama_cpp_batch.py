"""llama.cpp decoding several sequences in one batch, as its server does."""

from time import perf_counter

import llama_cpp

from benchmarks.peers.llama_cpp_peer import LlamaCpp, decode, set_row


class LlamaCppBatch(LlamaCpp):
    def tokens_per_second(self, sequences: int, steps: int) -> float:
        """From an empty context, and with no sampling or HTTP, all of which favours the peer."""
        settings = self._settings(256 * sequences, flash=sequences > 1)
        settings.n_seq_max = sequences
        settings.kv_unified = True  # with flash attention, the fastest of the settings tried for a batch
        self._open(settings)
        batch = llama_cpp.llama_batch_init(sequences, 0, 1)
        batch.n_tokens = sequences
        try:
            self._step(batch, 0)  # starts the threads, off the clock
            began = perf_counter()
            for position in range(1, steps + 1):
                self._step(batch, position)
            return sequences * steps / (perf_counter() - began)
        finally:
            llama_cpp.llama_batch_free(batch)

    def _step(self, batch: llama_cpp.llama_batch, position: int) -> None:
        for row in range(batch.n_tokens):
            set_row(batch, row, token=row + position, position=position, sequence=row)
        decode(self.context, batch)
