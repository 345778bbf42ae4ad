"""Speculation: filling a pass with guesses at the tokens to come.

Drafters offer guesses: `early_loop` reads a token's prediction before its last loop, through a fitted map where `head`
has one, and `ngrams` copies from earlier text. The guesses meet in one `tree`, which runs those that are likely enough
to pay, at the prices that `costs` measures. Each guess runs the same loops, with the same noise, as it would if it
were certain, so which guesses are made can change only the time.
"""

from looplm.engine.speculation.speculator import Speculator

__all__ = ["Speculator"]
