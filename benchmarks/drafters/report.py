"""The table, from each setting's rounds. A round holds the figures of each side that ran in it."""

from statistics import mean, median

from benchmarks.drafters.rows import DRAFTER, DRAFTER_IN_MATHS, RELEASE, ROWS, Row
from benchmarks.turns import table, with_spread

type Round = dict[str, dict]

_HEADER = [
    "Row",
    "Model",
    "Tokens/s",
    "Passes per token",
    "Share drafted",
    "Acceptance, top 1 / 2 / 3",
    "Against",
    "Ratio (range)",
    "Floor; goal",
    "At the rates for maths",
    "Over the earlier release",
]


def report(rounds_by_setting: dict[str, list[Round]]) -> str:
    lines = []
    for name, row in ROWS.items():
        rounds = rounds_by_setting.get(row.setting)
        if rounds and row.ours in rounds[0]:
            lines.append([name, row.setting, *_ours(row, rounds), *_against(row, rounds), _gain(row, rounds)])
    return table(_HEADER, lines)


def _ours(row: Row, rounds: list[Round]) -> list[str]:
    turns = [each[row.ours] for each in rounds]
    by_rank = zip(*(turn["acceptance"] for turn in turns if turn.get("acceptance")), strict=True)
    return [
        with_spread((turn["speed"] for turn in turns), unit=""),
        f"{median(turn['passes per token'] for turn in turns):.2f}",
        f"{mean(turn['share drafted'] for turn in turns):.2f}" if "share drafted" in turns[0] else "",
        " / ".join(f"{mean(shares):.2f}" for shares in by_rank),
    ]


def _against(row: Row, rounds: list[Round]) -> list[str]:
    targets = f"{row.floor}x; {row.goal}x" if row.floor else ""
    rivals = [side for side in row.against if all(side in each for each in rounds)]
    if not rivals:
        return ["", "", targets, ""]
    speeds = {side: median(each[side]["speed"] for each in rounds) for side in rivals}
    best = max(speeds, key=speeds.get)
    in_maths = [
        each[DRAFTER_IN_MATHS]["speed"] / max(speed_in_maths(each[side]) for side in rivals)
        for each in rounds
        if row.ours == DRAFTER and DRAFTER_IN_MATHS in each
    ]
    maths = f"{median(in_maths):.2f}x" if in_maths else ""
    return [f"{best}: {speeds[best]:.1f}", _ratio(row.ours, best, rounds), targets, maths]


def _gain(row: Row, rounds: list[Round]) -> str:
    if RELEASE not in row.sides or RELEASE not in rounds[0]:
        return ""
    gain = _ratio(row.ours, RELEASE, rounds)
    return f"{gain}; floor {row.gain}x" if row.gain else gain


def _ratio(ours: str, theirs: str, rounds: list[Round]) -> str:
    return with_spread(each[ours]["speed"] / each[theirs]["speed"] for each in rounds)


def speed_in_maths(turn: dict) -> float:
    return turn.get("speed in maths", turn["speed"])
