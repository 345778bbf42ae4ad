"""The tables and the plot of the `generation` benchmark. A ratio is always of two turns in one round."""

from pathlib import Path
from statistics import mean, median

lazy from matplotlib.figure import Figure

from benchmarks.turns import table, with_spread

PUBLISHED_AGREEMENT = {"Ouro-1.4B": "0.91-0.98", "Nanbeige4.2-3B": "0.03-0.04, in one informal report"}
WORK = {  # what it is called -> looplm's figure, and the peer's beside it
    "Decode": ("decode", "decode"),
    "Decode, against its n-gram lookup": ("decode", "lookup"),
    "Decode, greedy, against that lookup": ("greedy", "greedy lookup"),
    "Decode, n-gram drafts off": ("no n-grams", "decode"),
    "Decode, `--no-speculate`": ("plain", "decode"),
    "Prefill of 256 tokens": ("prefill", "prefill"),
}


def _row(work: str, precision: str, pairs: list[tuple[float, float]]) -> list[str]:
    speeds = [f"{median(side):.1f}" for side in zip(*pairs, strict=True)]
    return [work, precision, *speeds, with_spread(ours / theirs for ours, theirs in pairs)]


def _spoiled(run: dict) -> dict[str, list[tuple[dict, float]]]:
    found: dict[str, list[tuple[dict, float]]] = {}
    for each in run["rounds"]:
        turn = each["int8"]
        for rate, figures in turn["looplm"]["spoiled"].items():
            found.setdefault(rate, []).append((figures, turn["peer"]["decode"]))
    return found


def _rates(agreements: list[list[float]]) -> str:
    return ", ".join(f"{mean(loop):.2f}" for loop in zip(*agreements, strict=True))


def report(model: str, run: dict, is_grown: bool) -> str:
    rounds = run["rounds"]
    speeds = []
    limits = []
    for work, (key, peer_key) in WORK.items():
        for precision, peer_format in run["formats"].items():
            turns = [each[precision] for each in rounds]
            if key in turns[0]["looplm"] and peer_key in turns[0]["peer"]:
                pairs = [(turn["looplm"][key], turn["peer"][peer_key]) for turn in turns]
                speeds.append(_row(work, f"{precision} / {peer_format}", pairs))
    for turns in _spoiled(run).values():
        work = f"Decode, drafts spoiled to {_rates([figures['agreement'] for figures, _ in turns])}"
        speeds.append(_row(work, "int8 / Q8_0", [(figures["decode"], peer) for figures, peer in turns]))
    if rounds[0]["eager"]:
        pairs = [(each["bf16"]["looplm"]["decode"], each["eager"]) for each in rounds]
        speeds.append(_row("Decode, against eager PyTorch", "bf16", pairs))

    for precision in run["formats"]:
        turns = [each[precision]["looplm"] for each in rounds]
        passes = median(turn["passes"] for turn in turns)
        share = median(turn["share"] for turn in turns)
        worst = max(turns, key=lambda turn: turn["peak"] / turn["in use"])
        sizes = worst["in use"], worst["peak"], 1.15 * worst["in use"] + 0.6e9
        limits.append([precision, f"{passes:.2f}", f"{share:.0%}", *(f"{size / 1e9:.2f}" for size in sizes)])

    rates = _rates([each["int8"]["looplm"]["agreement"] for each in rounds])
    agreement = f"Early loops agree with the last on {rates}." if rates else "No early loop drafts."
    if is_grown:
        agreement += f" These are a tiny model's rates; the real one's first loop has {PUBLISHED_AGREEMENT[model]}."
    memory = ["Weights + cache, GB", "Peak, GB", "1.15 x that + 0.6"]
    title = f"{model} shape" if is_grown else model
    parts = [
        f"## {title}\n\n{run['processor']}, {run['threads']} threads, {len(rounds)} rounds.\n",
        table(["Work", "Weights", "looplm, tokens/s", "Peer, tokens/s", "Ratio (range)"], speeds),
        table(["Weights", "Passes per token", "Plain decode's share of bandwidth", *memory], limits),
        agreement + "\n",
    ]
    return "\n".join(parts)


def plot(run: dict, path: Path) -> bool:
    """Draws nothing where the first loop drafts too badly to be spoiled."""
    turns = [each["int8"] for each in run["rounds"]]
    spoiled = [pair for pairs in _spoiled(run).values() for pair in pairs]
    if not spoiled:
        return False
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    drafted = [(turn["looplm"], turn["peer"]["decode"]) for turn in turns]
    for label, pairs in (("with noise", spoiled), ("as drafted", drafted)):
        agreements = [ours["agreement"][0] for ours, _ in pairs]
        axes.scatter(agreements, [ours["decode"] / peer for ours, peer in pairs], label=label)
    plain = median(turn["looplm"]["plain"] / turn["peer"]["decode"] for turn in turns)
    axes.axhline(plain, c="grey", label="no speculation")
    axes.set(xlabel="Share of first-loop drafts that are right", ylabel="int8 speed / llama.cpp Q8_0", xlim=(0, 1))
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)
    return True
