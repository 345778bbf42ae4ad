"""What `tune` found, as sentences and tables."""

from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from looplm.tune.costs import Cost
from looplm.tune.drafter import TOP, DrafterReport
from looplm.tune.options import as_flags
from looplm.tune.tuning import Tuning
from looplm.util.machine import in_words


def parts(tuning: Tuning) -> Iterator[Text | Table]:
    yield Text(tuning.drafter.note)
    if tuning.drafter.loops:
        yield _drafts(tuning.drafter)
    if tuning.calibration:
        yield Text(f"Calibrated on {tuning.calibration.tokens:,} tokens, for int8-calibrated and int4-calibrated.")
    if not (baseline := tuning.baseline):
        return
    if costs := [cost for cost in tuning.costs if not cost.skipped]:
        tokens = costs[0].generated["tokens"]
        yield Text(f"Against {tuning.precision}, on {tokens:,} tokens that each wrote. None of these is switched on.")
        heads = "option", "KL", "same top token", "ms a token", "speed", "mean depth", "weights", "cache a token"
        yield _table(heads, [_line(cost, baseline, tuning.precision) for cost in (baseline, *costs)])
    if costs := [cost for cost in costs if cost.loops]:
        yield Text(f"KL and same top token after each loop, on {tuning.scored_tokens:,} tokens of given text.")
        lines = [[as_flags(cost.option), *(f"{_kl(x.kl)} {x.agreement:6.1%}" for x in cost.loops)] for cost in costs]
        yield _table(("option", *(f"loop {each.loop}" for each in costs[0].loops)), lines)
    for cost in tuning.costs:
        if cost.skipped:
            yield Text(f"Skipped {as_flags(cost.option)}: {cost.skipped}")


def _table(heads: tuple[str, ...], lines: list[list[str]]) -> Table:
    table = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for line in lines:
        table.add_row(*map(Text, line))
    return table


def _kl(value: float) -> str:
    return f"{value:.5f}"


def _drafts(drafter: DrafterReport) -> Table:
    def shares(values: tuple[float, ...] | None) -> str:
        return " ".join(f"{value:4.0%}" for value in values or ())

    lines = [[str(x.loop), shares(x.plain), shares(x.mapped), "yes" if x.uses_map else "no"] for x in drafter.loops]
    return _table(("loop", f"right in top {', '.join(map(str, TOP))}", "with a map", "uses it"), lines)


def _line(cost: Cost, baseline: Cost, precision: str) -> list[str]:
    assert cost.ms_per_token and baseline.ms_per_token
    generated = cost.generated
    return [
        as_flags(cost.option) or precision,
        _kl(generated["kl"]) if generated else "",
        f"{generated['agreement']:.1%}" if generated else "",
        f"{cost.ms_per_token:.2f}",
        f"{baseline.ms_per_token / cost.ms_per_token:.2f}x",
        f"{cost.mean_depth:.2f}",
        in_words(cost.weight_bytes or 0),
        f"{(cost.cache_bytes_per_token or 0) / 1000:,.1f} kB",
    ]
