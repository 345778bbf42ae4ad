"""The axes of a design, one to a file, and the choices on each.

A choice holds its settings, builds its module, and reports its parameters, arithmetic and cache. The rest of the
package asks it, so a user's choice works like ours. Modules are imported lazily: planning needs no torch.
"""

from looplm.spec.axes.carries import Carry, RandomStateCarry
from looplm.spec.axes.conditioning import Conditioning, Lora, ResidualScale
from looplm.spec.axes.halting import Halting
from looplm.spec.axes.kv import Kv
from looplm.spec.axes.mixers import Attention, DeltaNet, Mixer, RelativeAttention
from looplm.spec.axes.mlps import Dense, Experts, Mlp
from looplm.spec.axes.positions import LinearScaling, Llama3Scaling, PerPairScaling, Positions, Rope, Yarn
from looplm.spec.axes.shape import InnerLoop, Shape
from looplm.spec.choice import MAX_BLOCKS, MAX_LOOPS, Frozen, Loops, Size

__all__ = [
    "MAX_BLOCKS",
    "MAX_LOOPS",
    "Attention",
    "Carry",
    "Conditioning",
    "DeltaNet",
    "Dense",
    "Experts",
    "Frozen",
    "Halting",
    "InnerLoop",
    "Kv",
    "LinearScaling",
    "Llama3Scaling",
    "Loops",
    "Lora",
    "Mixer",
    "Mlp",
    "PerPairScaling",
    "Positions",
    "RandomStateCarry",
    "RelativeAttention",
    "ResidualScale",
    "Rope",
    "Shape",
    "Size",
    "Yarn",
]
