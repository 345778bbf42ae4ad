"""The engine: a scheduler that decides, a runner that computes, and the step that joins them.

A token runs the same blocks at every loop. So rows at different loops, of different sequences, share one pass over the
weights, and a pass has room for guesses at the tokens to come. A row's arithmetic depends on that row alone, so
whatever shares its passes, and whenever it runs, a request gets the same tokens to the bit.

One thread at a time may call an engine.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from looplm.engine.admission import MAX_RUNNING, Admission
from looplm.engine.cache import Budget, Cache, Prefixes
from looplm.engine.drafter_file import Fitted
from looplm.engine.node import Node
from looplm.engine.predictor import Predictor
from looplm.engine.programs import PASS_ROWS
from looplm.engine.runner import Runner
from looplm.engine.scheduler import Scheduler
from looplm.engine.sequence import Request, Sequence
from looplm.engine.speculation import Speculator
from looplm.engine.speculation.choice import SecondModel, can_speculate, drafter_for
from looplm.engine.speculation.fitting import Fitter, can_fit
from looplm.engine.speculation.tree import cache_share
from looplm.model.block_drafter import BlockDrafter
from looplm.model.network import Network
from looplm.ops.backend import Backend
from looplm.ops.devices import explaining_memory
from looplm.util.errors import ContextFullError, LooplmError
from looplm.util.machine import in_words

MAX_CHUNK = PASS_ROWS


class Statistics(NamedTuple):
    running: int  # sequences
    queued: int
    preemptions: int  # since the start
    cache_bytes: int  # in use, the prefix cache included
    reserved_bytes: int  # promised to the running
    prefix_bytes: int
    tap_seconds: float  # spent on reading early loops for taps, since the weights last changed


class Engine:
    def __init__(
        self,
        network: Network,
        backend: Backend,
        *,
        weight_bits: int,
        cache_number_bytes: float,
        cache_bytes: int | None,
        speculate: bool,
        chunk: int,
        prefix_cache: bool,
        drafter: SecondModel | None = None,
    ) -> None:
        """A pass reads `chunk` prompt tokens. By default the cache may take most of the memory that is free."""
        self.spec = spec = network.spec
        self.backend = backend
        self.cache = Cache(spec, cache_number_bytes, backend)
        self.prefixes = Prefixes(self.cache, prefix_cache)
        self.cache_number_bytes = cache_number_bytes
        self._weight_bits = weight_bits
        self._second_model = drafter
        self._record(network)
        speculates = speculate and can_speculate(spec) and backend.keeps_rows_apart
        speculator = Speculator(backend, cache_share(self.runner), self.predictor.head) if speculates else None
        self._start_drafters(speculator, network)
        self._budget = Budget(self.cache, cache_bytes)  # only now, since programs take memory too
        self.budget = self._budget.limit

        chunk = 1 if spec.kv.one_token_at_a_time else chunk
        self.admission = Admission(self.cache, self.prefixes, self._budget, chunk, speculates)
        self.scheduler = Scheduler(spec, self.admission, chunk, PASS_ROWS)
        self.scheduler.speculator = speculator
        self.scheduler.on_visits = self._hand_on_visits

    def step(self) -> list[Sequence]:
        """Run one batch. Returns the sequences that gained tokens or ended."""
        try:
            with explaining_memory("a smaller cache_bytes runs fewer requests at once"):
                return self._step()
        except Exception as error:
            return self._isolate(error)
        except BaseException:  # Ctrl-C
            self._restart()
            raise

    def _step(self) -> list[Sequence]:
        out_of_memory = [self.finish(sequence, "error") for sequence in self.admission.update()]
        batch = self.scheduler.schedule()
        if not batch.nodes:
            return out_of_memory
        began = self.backend.mark()
        self.runner.run(batch)
        ran = self.backend.mark()
        speculator = self.scheduler.speculator
        reading = self.predictor.read(batch, speculator if batch.speculates else None)
        if speculator:
            speculator.observe(batch, reading.rows, reading.is_final, (began, ran, self.backend.mark()))
        return out_of_memory + self.scheduler.commit(reading.sequences)

    # Sequences

    def bytes_needed(self, request: Request) -> int:
        """Of cache, to run it to its last token."""
        return self.admission.bytes_needed(request)

    def check(self, request: Request) -> None:
        """Refuse a request that could not run even alone. Any thread may call it."""
        prompt = len(request.prompt)
        asked = f"{prompt} prompt tokens and {request.max_tokens} new ones"
        if (prompt + request.max_tokens if request.max_tokens else request.last_position + 1) > self.spec.context:
            message = f"{asked} are more than the model's context of {self.spec.context}"
            raise ContextFullError(message, self.spec.context, prompt)
        if self.spec.prefix_lm and request.max_tokens > 1 and len(request.given) < prompt:
            raise LooplmError(
                "this model's prompt attends both ways, but scored tokens cannot; score and generate in two requests"
            )
        needed = self.bytes_needed(request)
        if needed > self.budget:
            message = f"{asked} need {in_words(needed)} of cache memory, and there is {in_words(self.budget)}"
            raise ContextFullError(message)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose request has passed `check`, or one that was paused."""
        speculator = self.scheduler.speculator
        is_crowded = len(self.admission.running) + self.admission.queued > 16  # and so has little use for drafts
        if speculator and not sequence.tap and sequence.request.max_tokens > 1 and not is_crowded:
            sequence.tap = speculator.fitted_map.fitter
        if self.spec.prefix_lm:
            sequence.both_ways_end = len(sequence.request.given)
        self.admission.add(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Free its place and its cache. When it is added again, it goes on with the same tokens."""
        self.admission.remove(sequence)

    def finish(self, sequence: Sequence, reason: str) -> Sequence:
        """End a sequence and free all that it holds, whatever state it is in."""
        sequence.finish_reason = sequence.finish_reason or reason
        self.admission.remove(sequence)
        return sequence

    def statistics(self) -> Statistics:
        """Any thread may call it."""
        admission = self.admission
        counts = len(admission.running), admission.queued, admission.preemptions
        sizes = self.cache.bytes_in_use, self._budget.reserved, self.prefixes.bytes
        return Statistics(*counts, *sizes, self.predictor.tap_seconds)

    @property
    def is_idle(self) -> bool:
        return not self.admission.running and not self.admission.queued

    @property
    def reads_early_loops(self) -> bool:
        """Whether a tap can have a token's logits after each loop, and not only when it leaves."""
        return self.predictor.reads_early_loops

    def expose(self, visits: list[int]) -> None:
        """Let taps read the outputs of these visits, which count from 0 through the unrolled model.

        A loop's last visit gives what the next loop starts from. No sequence may be running.
        """
        if isinstance(self._second_model, BlockDrafter):
            raise LooplmError("a block drafter has chosen the visits to expose; load the model with drafter=False")
        self.runner.expose(visits)

    def _hand_on_visits(self, node: Node) -> None:
        tap = node.sequence.tap
        if tap and tap.reads_visits:
            tap.on_visits(node.position, self.runner.exposed(node))
        if self.scheduler.speculator:
            self.scheduler.speculator.on_commit(node)

    # Weights and drafters

    def reload(self, network: Network) -> None:
        """After its weights have changed. The programs hold constants made from them, so they are recorded again."""
        self.prefixes.clear()
        self.prefixes.on_disk = None  # which belongs to the stored weights
        self._record(network)
        self._start_drafters(self.scheduler.speculator, network)

    @property
    def can_use_drafter(self) -> bool:
        return self.scheduler.speculator is not None and can_fit(self.runner)

    def new_fitter(self, most_tokens: int) -> Fitter | None:
        """A tap that collects states, and fits a drafter to them. None for a design that could not use one."""
        if not can_speculate(self.spec) or not can_fit(self.runner):
            return None
        return Fitter(self.runner, self.predictor.readout, most_tokens)

    def use_drafter(self, fitted: Fitted, head_rows: Callable[[Tensor], Tensor | None]) -> None:
        """Draft with these maps and this shortlist, and fit nothing more. `head_rows` reads the head for tokens."""
        speculator = self.scheduler.speculator
        assert speculator
        self.predictor.head.use_maps(fitted.maps)
        rows = head_rows(fitted.shortlist) if len(fitted.shortlist) else None
        if rows is not None:
            self.predictor.head.use_shortlist(fitted.shortlist, rows)
        speculator.fitted_map.forget_rates()
        speculator.fitted_map.fitter = None

    def _record(self, network: Network) -> None:
        self.runner = Runner(network, self.cache.stages, self.backend)
        self.predictor = Predictor(network, self.runner, self._weight_bits)

    def _start_drafters(self, speculator: Speculator | None, network: Network) -> None:
        if speculator:
            speculator.fitted_map.head = self.predictor.head
            speculator.fitted_map.fitter = Fitter(self.runner, self.predictor.readout) if can_fit(self.runner) else None
        if speculator and self._second_model:
            self.cache.remove_drafter()
            drafter = drafter_for(self._second_model, speculator.tree, network, self.runner, self.cache)
            speculator.use_second_model(drafter)
        self.backend.warm_up()  # now that every program is recorded

    # Faults

    def _isolate(self, error: Exception) -> list[Sequence]:
        """A failed step is tried again with fewer sequences, until one that runs alone is to blame."""
        suspects = self._restart()
        unfinished = [sequence for sequence in suspects if not sequence.finish_reason]
        if not suspects:  # then it was the one that was about to start
            unfinished = suspects = self.admission.first_queued()
        self.admission.places = max(1, len(unfinished) // 2)
        if len(unfinished) == 1:
            (culprit,) = unfinished
            culprit.error = " ".join(str(error).split()) or repr(error)
            culprit.exception = error
            self.finish(culprit, "error")
            self.admission.places = MAX_RUNNING
        return suspects

    def _restart(self) -> list[Sequence]:
        """Half a step leaves the cache in no known state. The running lose it, and will run their tokens again."""
        self.runner.undecided = None
        sequences = self.admission.restart()
        for sequence in sequences:
            sequence.tokens = sequence.request.prompt + [token.id for token in sequence.output]
            if reason := sequence.finish_reason or sequence.end_reason:
                self.finish(sequence, reason)
        return sequences
