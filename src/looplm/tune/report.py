"""What `tune` and `train_drafter` found, as sentences and tables."""

from collections.abc import Iterator

from rich.console import Group

from looplm.tune.blocks.training import TrainedDrafter
from looplm.tune.costs import Cost
from looplm.tune.drafter import TOP, DrafterReport
from looplm.tune.options import as_flags
from looplm.tune.tuning import Tuning
from looplm.util.machine import in_words
from looplm.util.tables import table


def training_parts(trained: TrainedDrafter) -> Iterator[Group | str]:
    yield (
        f"{trained.tokens_per_round:.2f} tokens a round, counting the anchor, at temperature {trained.temperature},"
        f" over {trained.rounds:,} rounds on prompts that it was not trained on."
    )
    columns = ["drafts accepted", *(f"{count}+" for count in range(1, len(trained.survival) + 1))]
    yield table("How far a block gets", columns, [["share of rounds", *(f"{share:.0%}" for share in trained.survival)]])
    yield f"Wrote {trained.parameters:,} parameters. Use them with --drafter {trained.folder}"


def tuning_parts(tuning: Tuning) -> Iterator[Group | str]:
    yield _drafts(tuning.drafter) if tuning.drafter.loops else tuning.drafter.note
    if tuning.calibration:
        yield f"Calibrated on {tuning.calibration.tokens:,} tokens, for int8-calibrated and int4-calibrated."
    measured = [cost for cost in tuning.costs if not cost.skipped]
    if tuning.baseline and measured:
        tokens = measured[0].generated["tokens"]
        title = f"Against {tuning.precision}, on {tokens:,} tokens that each wrote. None of these is switched on."
        columns = "option", "KL", "same top token", "ms a token", "speed", "mean depth", "weights", "cache a token"
        lines = [_line(cost, tuning.baseline, tuning.precision) for cost in (tuning.baseline, *measured)]
        yield table(title, columns, lines)
        yield f"Timed on {tuning.running_on}."
    by_loop = [cost for cost in measured if cost.loops]
    if by_loop:
        title = f"KL and same top token after each loop, on {tuning.scored_tokens:,} tokens of given text."
        lines = [[as_flags(cost.option), *(f"{x.kl:.5f} {x.agreement:6.1%}" for x in cost.loops)] for cost in by_loop]
        yield table(title, ("option", *(f"loop {each.loop}" for each in by_loop[0].loops)), lines)
    for reason in dict.fromkeys(cost.skipped for cost in tuning.costs if cost.skipped):
        flags = ", ".join(as_flags(cost.option) for cost in tuning.costs if cost.skipped == reason)
        yield f"Skipped {flags}: {reason}"


def _drafts(drafter: DrafterReport) -> Group:
    def shares(values: tuple[float, ...] | None) -> str:
        return " ".join(f"{value:4.0%}" for value in values or ())

    lines = [[str(x.loop), shares(x.plain), shares(x.mapped), "yes" if x.uses_map else "no"] for x in drafter.loops]
    return table(drafter.note, ("loop", f"right in top {', '.join(map(str, TOP))}", "with a map", "uses it"), lines)


def _line(cost: Cost, baseline: Cost, precision: str) -> list[str]:
    assert cost.ms_per_token and baseline.ms_per_token
    generated = cost.generated
    return [
        as_flags(cost.option) or precision,
        f"{generated['kl']:.5f}" if generated else "",
        f"{generated['agreement']:.1%}" if generated else "",
        f"{cost.ms_per_token:.2f}",
        f"{baseline.ms_per_token / cost.ms_per_token:.2f}x",
        f"{cost.mean_depth:.2f}",
        in_words(cost.weight_bytes or 0),
        f"{(cost.cache_bytes_per_token or 0) / 1000:,.1f} kB",
    ]
