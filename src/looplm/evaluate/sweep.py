"""Runs a benchmark at each setting, loading each set of weights once and one at a time."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from looplm.evaluate.accuracy import Accuracy
from looplm.evaluate.generated import FEWEST_TOKENS, Generated
from looplm.evaluate.grids import GridAccuracy
from looplm.evaluate.loss import Loss
from looplm.evaluate.measurement import Benchmark, Measurement, mean_interval
from looplm.evaluate.setting import Setting
from looplm.util.errors import LooplmError, LooplmWarning, check_count

type Report = dict[str, Any]


def sweep(
    benchmark: Benchmark, settings: Sequence[Setting], seed: int = 0, generated_tokens: int = FEWEST_TOKENS
) -> Iterator[Report]:
    """A report for each setting, model by model. Every setting is checked before the first runs.

    Where scoring given text would hide a setting's cost or harm, each also generates texts of `generated_tokens`.
    0 turns that off.
    """
    if not settings:
        raise LooplmError("a sweep needs at least one setting")
    check_count("seed", seed, 0, (1 << 32) - 2000)
    check_count("generated_tokens, unless it is 0,", generated_tokens or None, FEWEST_TOKENS)
    if isinstance(benchmark, Loss):  # rounding activations would move the loss by more than many settings do
        settings = [each if each.dtype or each.quantize else replace(each, dtype="float32") for each in settings]
    if not isinstance(benchmark, Accuracy) and any(setting.strategy for setting in settings):
        raise LooplmError("a strategy is scored on a generated task")
    described = {setting: setting.describe() for setting in settings}
    in_place = isinstance(benchmark, GridAccuracy)
    tokens = generated_tokens if not in_place and _needs_generated_text(list(described)) else 0
    for setting in described:
        setting.spec.require_kind(in_place)
        context = setting.spec.context
        if tokens >= context:
            raise LooplmError(f"generated_tokens is {tokens}, and {setting.model} has a context of {context}")
    benchmark.prepare(list(described))
    for group in _grouped(described, lambda setting: setting.model):
        measured, texts = _measure(benchmark, group, seed, tokens)
        generated = _judge(texts)
        baseline = max(group, key=lambda setting: (not setting.lossy, not setting.strategy, setting.depth))
        for setting in group:
            against = None if setting is baseline else measured[baseline]
            report = described[setting] | _report(measured[setting], against)
            if any(each.strategy for each in group):
                report["equal_time"] = _equal_time(setting, measured)
            report["seed"] = seed
            if tokens:
                report["generated"] = generated[setting]
            yield report


def _needs_generated_text(settings: list[Setting]) -> bool:
    """Scoring shows neither the harm of a lossy setting, nor what exits and precision do to the time of decoding."""
    if any(setting.lossy for setting in settings):
        return True
    precisions = {setting.dtype for setting in settings}
    return len(settings) > 1 and (len(precisions) > 1 or any(setting.exits for setting in settings))


def _equal_time(setting: Setting, measured: dict[Setting, Measurement]) -> list[Report]:
    """For each depth, the setting with the most samples that took no longer than this one, and is otherwise alike."""
    alike = [
        each
        for each in measured
        if each.samples and replace(each, loops=setting.loops, samples=setting.samples) == setting
    ]
    if len({each.depth for each in alike}) < 2 or len({each.samples for each in alike}) < 2:
        return []
    within = [each for each in alike if measured[each].seconds <= measured[setting].seconds]
    most = {each.depth: each for each in sorted(within, key=lambda each: (each.depth, each.samples))}
    return [
        {
            "loops": depth,
            "samples": each.samples,
            "accuracy": measured[each].scores[0].value,
            "seconds": measured[each].seconds,
        }
        for depth, each in most.items()
    ]


def _grouped(settings: Iterable[Setting], key: Callable[[Setting], Hashable]) -> list[list[Setting]]:
    groups: dict[Hashable, list[Setting]] = {}
    for setting in settings:
        groups.setdefault(key(setting), []).append(setting)
    return list(groups.values())


def _measure(
    benchmark: Benchmark, settings: list[Setting], seed: int, tokens: int
) -> tuple[dict[Setting, Measurement], list[Generated]]:
    measured: dict[Setting, Measurement] = {}
    texts: list[Generated] = []
    for group in _grouped(settings, lambda setting: setting.weights):
        exact = [setting for setting in group if not setting.needs_engine]
        if isinstance(benchmark, Loss) and exact:
            measured |= zip(exact, benchmark.measure_exact(exact, seed), strict=True)
        if tokens or any(setting not in measured for setting in group):
            gc.collect()  # the weights before these
            llm: Any = group[0].open_solver() if group[0].spec.in_place else group[0].open()
            left = [setting for setting in group if setting not in measured]
            for depths in _grouped(left, lambda setting: tuple(setting.options_at_any_depth.values())):
                measured |= zip(depths, benchmark.measure(llm, depths, seed), strict=True)
            for setting in left:
                measured[setting].facts["device"] = llm.running_on
            if tokens:
                texts += [Generated.sample(llm, each, measured[each].prompts, tokens, seed) for each in group]
            del llm
    return measured, texts


def _judge(texts: list[Generated]) -> dict[Setting, Report]:
    reports = {text.setting: text.cost() for text in texts}
    lossy = {text.setting: text for text in texts if text.setting.lossy}
    for group in _grouped(lossy, lambda setting: setting.exact.weights):
        gc.collect()
        try:
            exact = group[0].exact.open()
        except LooplmError as error:  # it may be why the user quantised
            warnings.warn(f"nothing is compared with the exact model: {error}", LooplmWarning, stacklevel=2)
            continue
        for setting in group:
            reports[setting] |= lossy[setting].against(exact)
        del exact
    return reports


def _report(measurement: Measurement, baseline: Measurement | None) -> Report:
    report: Report = {"metrics": [score.name for score in measurement.scores]}
    for name, value, interval in measurement.scores:
        report |= {name: value, f"{name}_interval": interval}
    if baseline and baseline.values is not None and measurement.values is not None:
        changes = measurement.values - baseline.values  # on the same tokens, so most of the noise cancels
        report |= {"change": float(changes.mean(dtype=float)), "change_interval": mean_interval(changes)}
    return report | {"mean_depth": measurement.mean_depth, "seconds": measurement.seconds} | measurement.facts
