"""The scheduler as a pure policy. A toy stands for the model: it hashes all that it reads through the cache."""

import math
from itertools import count
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.engine import Request, Sequence, Token
from looplm.engine.admission import MAX_RUNNING, Admission
from looplm.engine.cache import Budget, Cache, Prefixes
from looplm.engine.cache.sequence_cache import kv_views
from looplm.engine.node import Progress
from looplm.engine.scheduler import Scheduler
from looplm.ops.backend import Slab
from looplm.ops.paging import host_words
from looplm.spec import design

STOP, VOCAB, LOOPS = 0, 40, 3
MIXER = {"kind": "attention", "heads": 1, "kv_heads": 1, "head_dim": 4}
DESIGNS = {
    "per-loop": {},
    "last-loop": {"kv": "last-loop"},
    "modulo": {"kv": "modulo:2"},
    "shared": {"kv": "shared"},
    "window": {"mixers": [MIXER | {"window": 7}]},
}


class ToyBackend:
    device = torch.device("cpu")

    def __init__(self, prompts_differ_from):
        self.prompts_differ_from = prompts_differ_from
        self.memory = {}
        self._starts = count(1 << 30, 1 << 30)

    def allocate(self, size):
        return Slab(next(self._starts), None)

    def move(self, target, source, size):
        for offset in range(0, size, 32):
            self.memory[target + offset] = self.memory.get(source + offset)

    def release_memory(self):
        pass


class Toy:
    """An engine with no model."""

    def __init__(self, name="per-loop", tokens=10_000, chunk=16, reuse=True, prompts_differ_from=1 << 40):
        """Its cache holds about that many `tokens`."""
        spec = design("vanilla", size=1, loops=LOOPS, context=8192, **{"mixers": [MIXER]} | DESIGNS[name])
        self.backend = ToyBackend(prompts_differ_from)
        with patch("looplm.engine.cache.pages.SLAB_BYTES", 4096):
            self.cache = Cache(spec, 4, self.backend)
        self.prefixes = Prefixes(self.cache, reuse)
        self.budget = Budget(self.cache, tokens * LOOPS * 32)
        chunk = 1 if spec.kv.one_token_at_a_time else chunk
        self.admission = Admission(self.cache, self.prefixes, self.budget, chunk, speculates=False)
        self.scheduler = Scheduler(spec, self.admission, chunk, 160)
        self.steps = 0

    def add(self, prompt, new, client=0, exits=False, stops=True):
        request = Request(prompt, new, LOOPS, 0.5 if exits else math.inf, stop_ids=frozenset([STOP] * stops))
        sequence = Sequence(request)
        sequence.client = client
        self.admission.add(sequence)
        return sequence

    @property
    def is_idle(self):
        return not self.admission.running and not self.admission.queued

    def step(self):
        assert not self.admission.update()
        batch = self.scheduler.schedule()
        assert 0 < len(batch.nodes) <= 160
        for _ in range(batch.passes):
            self._pass(batch.nodes)
        assert self.cache.bytes_in_use <= self.budget.limit
        self.scheduler.commit(list(dict.fromkeys(node.sequence for node in batch.nodes)))
        assert self.cache.bytes_in_use <= self.budget.limit
        self.steps += 1

    def run(self, until=lambda: False):
        while not self.is_idle and not until():
            self.step()
            assert self.steps < 50_000

    def _pass(self, nodes):
        (pages,) = self.cache.all_pages
        memory = self.backend.memory
        views, tails = kv_views(pages, nodes, [node.loop for node in nodes])
        for node, (*_, slot) in zip(nodes, views, strict=True):
            rounding = node.in_prompt and node.position >= self.backend.prompts_differ_from
            node.state = hash((node.state or node.token, node.position, node.loop, rounding))
            if slot:
                memory[slot] = node.state
        for node, (table, settled, tail, position, _) in zip(nodes, views, strict=True):
            slots = [*host_words(table, settled).tolist(), *tails[tail : tail + position + 1 - settled]]
            node.state = hash((node.state, *(memory[slot] for slot in slots[-(pages.store.window or 1 << 30) :])))
            node.loop += 1
            node.progress = Progress.LOOPING
            if node.loop == LOOPS or (node.sequence.request.cutoff < 1 and node.state % 3 == 0):
                node.sequence.cache.fill_holes([pages], node)
                node.next = Token(node.state // 7 % VOCAB, node.loop, None)
                node.progress = Progress.FINISHED


jobs = st.tuples(
    st.integers(1, 3),  # the prompt's kind, so that some share a start
    st.integers(1, 70),  # its length
    st.integers(1, 90),  # new tokens
    st.integers(0, 2),  # the client
    st.booleans(),  # early exits
    st.integers(0, 12),  # steps before the next arrives
    st.sampled_from([None, None, None, "pause", "restart", "cancel"]),
)


@settings(max_examples=120)
@given(
    st.sampled_from(list(DESIGNS)),
    st.lists(jobs, min_size=2, max_size=8),
    st.sampled_from([176, 256, 400]),
    st.sampled_from([1, 5, 64]),
    st.sampled_from([20, 1 << 40]),
    st.booleans(),
)
def test_every_request_ends_with_its_solo_tokens_and_the_pages_balance(name, jobs, tokens, chunk, differ_from, reuse):
    toy, started = Toy(name, tokens, chunk, reuse, differ_from), []
    with patch("looplm.engine.cache.pages.SPARE_BYTES", 0):
        for kind, length, new, client, exits, steps, event in jobs:
            prompt = [1 + index * (1 if index < 20 else kind) % 30 for index in range(length)]
            sequence = toy.add(prompt, new, client, exits, stops=kind == 1)
            started.append((sequence, (prompt, new, 0, exits, kind == 1)))
            toy.run(until=lambda end=toy.steps + 4 * steps: toy.steps >= end)
            oldest = next((each for each, _ in started if not each.finish_reason), None)
            if event == "restart":
                toy.admission.restart()
            elif event and oldest:
                oldest.finish_reason = "cancelled" if event == "cancel" else None
                toy.admission.remove(oldest)
                if event == "pause":
                    toy.admission.add(oldest)
        toy.run()
    assert (toy.cache.bytes_in_use, toy.budget.reserved) == (toy.prefixes.bytes, 0)
    toy.prefixes.clear()
    assert toy.cache.bytes_in_use == 0
    for sequence, job in started:
        alone = Toy(name, reuse=False, prompts_differ_from=differ_from)
        solo = alone.add(*job)
        alone.run()
        if sequence.finish_reason == "cancelled":
            assert sequence.output == solo.output[: len(sequence.output)]
        else:
            assert (sequence.output, sequence.depths) == (solo.output, solo.depths)
            assert sequence.finish_reason == solo.finish_reason


def test_under_pressure_the_newest_is_preempted_and_the_oldest_never():
    toy = Toy(tokens=512)
    sequences = [toy.add([index + 1] * 10, 400, stops=False) for index in range(3)]
    toy.run()
    assert [len(each.output) for each in sequences] == [400] * 3
    assert sequences[0].stats.preemptions == 0 < sequences[2].stats.preemptions <= 2


def test_requests_that_ask_for_all_the_cache_and_stop_early_run_together():
    toy = Toy(tokens=4096)
    sequences = [toy.add([index + 1] * 60, 4000, client=index, stops=False) for index in range(8)]
    toy.run(until=lambda: len(sequences[0].output) == 200)
    assert min(len(each.output) for each in sequences) > 150
    assert toy.admission.preemptions == 0


def test_a_large_batch_on_a_small_cache_wastes_little_work():
    toy = Toy(tokens=2048, reuse=False)
    sequences = [toy.add([1 + index % 30] * 10, 120, stops=False) for index in range(100)]
    toy.run()
    assert sum(each.stats.preemptions for each in sequences) < 25


@pytest.mark.parametrize("client", [0, 1])
def test_a_short_prompt_does_not_wait_for_long_ones(client):
    toy = Toy(chunk=128)
    long = [toy.add([5] * 1000, 2) for _ in range(3)]  # the later two wait to share the first's prefix
    toy.step()
    short = toy.add([7] * 10, 4, client, stops=False)
    toy.run(until=lambda: short.finish_reason)
    assert toy.steps <= 5 and not long[0].output


def test_a_short_prompt_does_not_wait_for_a_long_one_with_the_same_system_prompt():
    toy = Toy(chunk=128)
    long = toy.add([3] * 40 + [5] * 6000, 2)
    toy.step()
    short = toy.add([3] * 40 + [7] * 10, 4, client=1, stops=False)
    toy.run(until=lambda: short.finish_reason)
    assert toy.steps <= 6 and not long.output


def test_prompts_of_like_lengths_read_their_shared_start_once():
    toy = Toy(chunk=128)
    sequences = [toy.add([3] * 100 + [last] * (400 - 50 * last), 2, client=last) for last in (0, 1, 2)]
    toy.run()
    assert [each.stats.cached_tokens for each in sequences] == [0, 100, 100]


def test_short_prompts_cannot_hold_up_a_long_one_for_ever():
    toy = Toy(chunk=32, reuse=False)
    long = toy.add([5] * 200, 1)
    while not long.output:
        toy.add([7] * 32, 1, client=1)
        toy.step()
        assert toy.steps <= 200 / 8


@pytest.mark.parametrize("tokens", [1024, 100_000])
def test_one_clients_many_requests_keep_no_other_client_out(tokens):
    toy = Toy(tokens=tokens, chunk=128)
    many = [toy.add([5], 500, stops=False) for _ in range(2 * MAX_RUNNING)]
    toy.run(until=lambda: toy.steps == 40)
    other = toy.add([7] * 100, 3, client=1, stops=False)
    toy.run(until=lambda: other.finish_reason)
    assert toy.steps <= 45 and not many[0].finish_reason


def test_a_large_request_is_not_overtaken_for_ever():
    toy = Toy(tokens=512, chunk=128, reuse=False)
    toy.add([7], 20, client=1, stops=False)
    toy.step()
    large = toy.add([5] * 470, 1)
    for client in count(2):
        toy.add([7], 20, client, stops=False)
        for _ in range(8):
            toy.step()
            if large.output:
                return
        assert client < 30
