"""All that you need to add a carry, mixer, MLP, halting rule or objective in a file of your own.

A part is two classes. Its choice holds the settings, is saved with the model under its `kind`, and builds the module.
The module holds the parameters and computes, with arithmetic and `rows.ops` alone, so that the engine can record it.

    A subclass of                  defines                          Its module
    Carry, RandomStateCarry        build(spec)                      CarryModule: begin, enter, leave, update, finish
    Mixer                          build(site), cache()             Part: forward(x, rows)
    Mlp                            build(site)                      Part: forward(x, rows)
    Halting, TrainingFreeHalting   build(spec)                      HaltingModule: begin and update keep state["stop"]
    LogitHalting                   logit_rule()
    Objective                      weights(run), cost(run, losses)

- Make matrices with `site.linear` or `Linear`, and other parameters with `site.norm`, `Norm` or `self.declare`, so that
  the planner counts them. Call a layer as `layer(x, rows)`.
- On activations use only `+ - * / >=`, slices of the last dimension and `rows.ops` (see `ops/interface.py`). `LLM`
  names any line that it cannot record.
- A mixer calls `rows.attend` or `rows.recur` once, and `rows.history` within its `history_size`.
- Rows in one pass are at different loops, so read per-loop values with `rows.ops.lookup(table, rows.loop)`.
"""

from looplm.model.carry import CarryModule
from looplm.model.halting import HaltingModule, zeros
from looplm.model.layers import Linear, Norm, Part, constant, fan_in, normal, split
from looplm.model.rows import Rows, State
from looplm.spec import ModelSpec
from looplm.spec.axes import Carry, Halting, Mixer, Mlp, RandomStateCarry
from looplm.spec.axes.halting import Gated, LogitHalting, TrainingFreeHalting
from looplm.spec.axes.mixers import KeysAndValues, RecurrentState
from looplm.spec.costs import Count
from looplm.spec.site import Site
from looplm.train.methods import Objective
from looplm.train.unroll import Unrolled

__all__ = [
    "Carry",
    "CarryModule",
    "Count",
    "Gated",
    "Halting",
    "HaltingModule",
    "KeysAndValues",
    "Linear",
    "LogitHalting",
    "Mixer",
    "Mlp",
    "ModelSpec",
    "Norm",
    "Objective",
    "Part",
    "RandomStateCarry",
    "RecurrentState",
    "Rows",
    "Site",
    "State",
    "TrainingFreeHalting",
    "Unrolled",
    "constant",
    "fan_in",
    "normal",
    "split",
    "zeros",
]
