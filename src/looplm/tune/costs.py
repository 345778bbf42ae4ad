"""What each lossy option costs in accuracy, and what it saves. One model is in memory at a time."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from looplm.evaluate.generated import Generated
from looplm.evaluate.setting import Setting
from looplm.llm import LLM
from looplm.plan.cache import kv_bytes_per_token
from looplm.solve.groups import UNFILTERED
from looplm.tune.options import Option, as_flags
from looplm.tune.predictions import depths_of, divergences, log_probabilities
from looplm.tune.texts import Texts
from looplm.tune.timing import Decoding, decode_alone
from looplm.util.errors import LooplmError, LooplmWarning

OUT_OF_TIME = "no time was left; use --option, or more --minutes"
_TIMED = 2  # texts
_TIMED_SECONDS = 4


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


class Comparison:
    """Measures options against the model that `loading` opens, on `count` of the held-out texts."""

    def __init__(self, model: str, loading: dict[str, Any], texts: Texts, count: int, new_tokens: int) -> None:
        self._model = model
        self._loading = loading
        self._prompts = texts.prompts[:count]
        self._count = count
        self._new_tokens = new_tokens
        self.baseline = Cost({})
        began = monotonic()
        with self._open({}) as llm:
            self._loading_seconds = monotonic() - began
            written = self._generate(llm, self.baseline)
            self._answers = texts.answers[:count] if texts.answers else [each.token_ids for each in written.results]
            self.scored_tokens = sum(map(len, self._answers))
            self._depths = depths_of(llm.spec.loops)
            began = monotonic()
            self._exact = self._predict(llm, None)
            self._scoring_seconds = monotonic() - began

    def measure(self, options: Sequence[Option], deadline: float, progress: Callable[[str], None]) -> list[Cost]:
        """After the first, an option is skipped if it would not end by `deadline`, a time of `monotonic`."""
        costs = []
        written: list[Generated] = []
        last_seconds = 0.0
        for number, option in enumerate(options, 1):
            began = monotonic()
            still_needed = last_seconds + self._loading_seconds + (len(written) + 1) * self._scoring_seconds
            if written and began + still_needed > deadline:
                costs.append(Cost(dict(option), skipped=OUT_OF_TIME))
                continue
            progress(f"measuring {as_flags(option)} ({number} of {len(options)})")
            cost = Cost(dict(option))
            try:
                written.append(self._measure(cost))
            except LooplmError as error:  # such as one that this device lacks
                cost = Cost(dict(option), skipped=str(error))
            costs.append(cost)
            last_seconds = monotonic() - began
        progress("scoring what each wrote")
        with self._open({}) as exact:
            for cost, text in zip((cost for cost in costs if not cost.skipped), written, strict=True):
                cost.generated = {"tokens": self._count * self._new_tokens} | text.against(exact)
        return costs

    def _open(self, option: Option) -> LLM:
        own = {name: value for name, value in option.items() if name != "exit_threshold"}
        return LLM(self._model, drafter=False, prefix_cache=False, store_quantized=False, **self._loading | own)

    def _measure(self, cost: Cost) -> Generated:
        with self._open(cost.option) as llm:
            written = self._generate(llm, cost)
            if llm.spec.kv.keeps_prompts_whole:  # a given text would show no harm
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
        prompts = list(islice(cycle(self._prompts), self._count))
        settings: dict[str, Any] = {**UNFILTERED, "temperature": 1, "ignore_eos": True, "max_tokens": self._new_tokens}
        settings["exit_threshold"] = cost.option.get("exit_threshold")
        timed = decode_alone(llm, prompts[:_TIMED], settings | {"seed": 0}, _TIMED_SECONDS)
        cost.ms_per_token = 1000 / Decoding.of(timed).tokens_per_second
        texts = [llm.prepare(ids, seed=index, logprobs=1, **settings) for index, ids in enumerate(prompts)]
        written = Generated(Setting(self._model), prompts, llm.complete(texts))
        cost.mean_depth = written.cost()["mean_depth"]
        cost.weight_bytes = llm.weight_bytes
        cost.cache_bytes_per_token = kv_bytes_per_token(llm.spec, llm.engine.cache_number_bytes)
        return written
