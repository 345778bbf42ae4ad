"""What each lossy option costs in accuracy, and what it saves. One model is in memory at a time."""

import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from looplm.evaluate.generated import Generated
from looplm.evaluate.setting import Setting
from looplm.llm import LLM
from looplm.plan.cache import kv_bytes_per_token
from looplm.solve.groups import UNFILTERED
from looplm.tune.options import Option, as_flags
from looplm.tune.predictions import divergences, log_probabilities
from looplm.tune.texts import HELD_OUT, Texts
from looplm.util.errors import LooplmError, LooplmWarning

_TIMED = 2  # texts, written one at a time as in a chat; the others share their passes


@dataclass(frozen=True)
class LoopCost:
    """On given text, with both models stopped after this loop."""

    loop: int
    kl: float
    agreement: float  # the share of tokens at which both have the same favourite


@dataclass
class Cost:
    option: dict[str, Any]  # empty for the baseline
    skipped: str | None = None  # why it could not run, and so has no figures
    ms_per_token: float | None = None
    mean_depth: float | None = None
    weight_bytes: int | None = None
    cache_bytes_per_token: int | None = None
    loops: list[LoopCost] = field(default_factory=list)
    generated: dict[str, Any] = field(default_factory=dict)  # KL and agreement on its own text, as `looplm eval` has


def depths_of(loops: int) -> list[int]:
    return [depth for depth in range(1, loops + 1) if loops <= 4 or depth == loops or depth.bit_count() == 1]


class Comparison:
    """Measures options against the model that `loading` opens."""

    def __init__(self, model: str, loading: dict[str, Any], texts: Texts, new_tokens: int) -> None:
        self._model = model
        self._loading = loading
        self._prompts = texts.prompts
        self._new_tokens = new_tokens
        self.baseline = Cost({})
        llm = self._open({})
        written = self._generate(llm, self.baseline)
        self._answers = texts.answers or [result.token_ids for result in written.results]
        self.scored_tokens = sum(map(len, self._answers))
        self._depths = depths_of(llm.spec.loops)
        self._exact = self._predict(llm, None)

    def measure(self, options: Sequence[Option], progress: Callable[[str], None]) -> list[Cost]:
        costs = []
        written = []
        for number, option in enumerate(options, 1):
            progress(f"measuring {as_flags(option)} ({number} of {len(options)})")
            cost = Cost(dict(option))
            try:
                written.append(self._measure(cost))
            except LooplmError as error:  # such as one that this device lacks
                cost = Cost(dict(option), skipped=str(error))
            costs.append(cost)
        progress("scoring what each wrote")
        exact = self._open({})
        for cost, text in zip((cost for cost in costs if not cost.skipped), written, strict=True):
            cost.generated = {"tokens": HELD_OUT * self._new_tokens} | text.against(exact)
        return costs

    def _open(self, option: Option) -> LLM:
        gc.collect()  # the weights before these
        own = {name: value for name, value in option.items() if name != "exit_threshold"}
        return LLM(self._model, prefix_cache=False, store_quantized=False, **self._loading | own)

    def _measure(self, cost: Cost) -> Generated:
        llm = self._open(cost.option)
        written = self._generate(llm, cost)
        if llm.spec.kv.merges_generated:  # a given text keeps every loop's keys and values, and would show no harm
            return written
        predicted = self._predict(llm, cost.option.get("exit_threshold"))
        for depth, exact, ours in zip(self._depths, self._exact, predicted, strict=True):
            agreement = (ours.argmax(1) == exact.argmax(1)).double().mean()
            cost.loops.append(LoopCost(depth, float(divergences(exact, ours).mean()), float(agreement)))
        return written

    def _predict(self, llm: LLM, threshold: float | None) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=LooplmWarning):  # of a depth that was not trained
            return log_probabilities(llm, self._prompts, self._answers, self._depths, torch.float16, threshold)

    def _generate(self, llm: LLM, cost: Cost) -> Generated:
        """The estimate of KL needs draws from the model's own distribution."""
        prompts = list(islice(cycle(self._prompts), HELD_OUT))
        settings: dict[str, Any] = {**UNFILTERED, "temperature": 1, "ignore_eos": True, "logprobs": 1}
        settings["exit_threshold"] = cost.option.get("exit_threshold")
        llm.generate(prompts[0][-1:], max_tokens=8, seed=0, **settings)  # lets the engine time its passes
        texts = [llm.prepare(ids, max_tokens=self._new_tokens, seed=n, **settings) for n, ids in enumerate(prompts)]
        results = [llm.complete([text])[0] for text in texts[:_TIMED]] + llm.complete(texts[_TIMED:])
        written = Generated(Setting(self._model), prompts, results)
        cost.ms_per_token = sum(1000 / result.tokens_per_second for result in results[:_TIMED]) / _TIMED
        cost.mean_depth = written.cost()["mean_depth"]
        cost.weight_bytes = llm.weight_bytes
        cost.cache_bytes_per_token = kv_bytes_per_token(llm.spec, llm.engine.cache_number_bytes)
        return written
