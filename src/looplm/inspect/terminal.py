"""A trace in brief, for the terminal."""

from typing import Any

from rich.console import Group

from looplm.inspect.trace import Trace
from looplm.util.tables import table

_MOST_TOKENS = 16
_MOST_LOOPS = 16
_MOST_COLUMNS = 4
_COLUMNS = {
    "agreement": ("agrees", "{:.0%}"),
    "settled": ("settled", "{:.0%}"),
    "kl": ("KL to last", "{:.3g}"),
    "loss": ("loss", "{:.3f}"),
    "change": ("change", "{:.3g}"),
    "size": ("size", "{:.3g}"),
    "exit_probability": ("exit", "{:.0%}"),
    "running": ("running", "{:.0%}"),
}


def tables(trace: Trace) -> list[Group]:
    summary = trace.summary()
    tokens, loops = trace.kl.shape
    by_loop = [
        [str(loop + 1), *(_COLUMNS[name][1].format(values[loop]) for name, values in summary.items())]
        for loop in _spread(loops, _MOST_LOOPS)
    ]
    shown = _spread(loops, _MOST_COLUMNS)
    by_token = [
        [
            _quoted(trace, trace.token_ids[token]),
            *(_quoted(trace, trace.top_ids[token, loop, 0]) for loop in shown),
            str(int(trace.settles[token])),
            str(int(trace.depth[token])),
        ]
        for token in range(tokens)[-_MOST_TOKENS:]
    ]
    which = f"the last {_MOST_TOKENS} tokens" if tokens > _MOST_TOKENS else "each token"
    return [
        table(f"Means over {tokens} tokens", ["loop", *(_COLUMNS[name][0] for name in summary)], by_loop),
        table(f"Predictions after {which}", ["token", *(f"loop {n + 1}" for n in shown), "settles", "depth"], by_token),
    ]


def _spread(loops: int, most: int) -> list[int]:
    """All loops, or `most` of them from the first to the last, closer together where the state moves most."""
    if loops <= most:
        return list(range(loops))
    return [max(index, round(loops ** (index / (most - 1))) - 1) for index in range(most)]


def _quoted(trace: Trace, token: Any) -> str:
    return repr(trace.texts[int(token)])  # which also spells out whatever could steer a terminal
