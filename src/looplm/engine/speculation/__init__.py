"""Speculation: filling a pass with guesses at the tokens to come.

Each kind of `drafter` has a file. `early_loop` reads a token's prediction before its last loop, `fitted_map` does so
for loops that were never trained to predict, and `ngrams` copies from earlier text. `small_model` and `block` run a
second model. Their guesses meet in one `tree`, which runs those that are likely enough to pay, at the prices that
`costs` measures. Each guess runs the same loops, with the same noise, as it would if it were certain, so which guesses
are made can change only the time.
"""

from looplm.engine.speculation.speculator import Speculator

__all__ = ["Speculator"]
