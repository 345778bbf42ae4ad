"""A block: a mixer and an MLP, each on a residual branch."""

import math

from torch import Tensor, nn

from looplm.model.conditioning import Modulation
from looplm.model.layers import Layers
from looplm.model.mixers import make_mixer
from looplm.model.mlp import make_mlp
from looplm.model.rows import Rows
from looplm.spec import ModelSpec, StageSpec, axes


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, stage: StageSpec, index: int) -> None:
        super().__init__()
        knowing, layers = stage.conditioning, Layers(spec.norm_eps)
        if isinstance(knowing, axes.Lora):
            layers = Layers(spec.norm_eps, spec.loops, knowing.rank)
        self.mixer, self.mlp = make_mixer(spec, stage, index, layers), make_mlp(spec, layers)
        self.norms_before = nn.ModuleList(layers.norm(spec.width) for _ in range(2) if "after" not in spec.norms)
        self.norms_after = nn.ModuleList(layers.norm(spec.width) for _ in range(2) if spec.norms != "before")
        self.norms_branch, self.norms_sum = spec.norms.endswith("branch"), spec.norms.endswith("sum")
        self.modulation = Modulation(spec.width) if knowing.kind == "modulation" else None
        self.scale = None
        if isinstance(knowing, axes.ResidualScale):
            self.scale = knowing.strength / (spec.loops * math.sqrt(spec.shape.core))

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        knobs = self.modulation(rows) if self.modulation else [(None, self.scale)] * 2
        for index, (function, (gain, gate)) in enumerate(zip((self.mixer, self.mlp), knobs, strict=True)):
            branch = self.norms_before[index](x, rows) if self.norms_before else x
            branch = function(branch if gain is None else branch * gain, rows)
            if self.norms_branch:
                branch = self.norms_after[index](branch, rows)
            x = x + (branch if gate is None else branch * gate)
            if self.norms_sum:
                x = self.norms_after[index](x, rows)
        return x
