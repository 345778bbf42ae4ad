"""The engine generates tokens for many requests at once. `engine.py` says how.

Other packages use the names here, and nothing behind them.
"""

lazy from looplm.engine.cache.prefix_files import PrefixFiles
lazy from looplm.engine.contrast import check_contrast
lazy from looplm.engine.engine import MAX_CHUNK, Engine, Statistics
lazy from looplm.engine.grids import GridRunner
lazy from looplm.engine.logprobs import log_total
lazy from looplm.engine.sequence import Constraint, Contrast, Request, Sequence, Stats, Steering, Token
lazy from looplm.engine.speculation.choice import SecondModel, check_drafter
lazy from looplm.engine.speculation.fitting import Fitter, helpful_maps
lazy from looplm.engine.taps import Tap

__all__ = [
    "MAX_CHUNK",
    "Constraint",
    "Contrast",
    "Engine",
    "Fitter",
    "GridRunner",
    "PrefixFiles",
    "Request",
    "SecondModel",
    "Sequence",
    "Statistics",
    "Stats",
    "Steering",
    "Tap",
    "Token",
    "check_contrast",
    "check_drafter",
    "helpful_maps",
    "log_total",
]
