"""A block: a mixer and an MLP, each on a residual branch."""

from typing import Any

from torch import Tensor, nn

from looplm.model.layers import Linear, Part, constant
from looplm.model.rows import Rows
from looplm.model.short_filter import ShortFilter
from looplm.spec import BlockSpec, ModelSpec, StageSpec
from looplm.spec.site import Site

_FIRST_RATE = 0.25


class SphereStep(Part):
    """nGPT's residual: the state has length 1, and each channel moves a learned share of the way to the branch's."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.norm = site.unit_norm(site.width)
        self.rate = self.declare("rate", (site.width,), constant(_FIRST_RATE))

    def forward(self, x: Tensor, branch: Tensor, rows: Rows) -> Tensor:
        """What is added to `x`."""
        return (self.norm(branch, rows) - x) * self.rate.abs()


class Block(nn.Module):
    def __init__(self, model: ModelSpec, stage: StageSpec, spec: BlockSpec) -> None:
        super().__init__()
        site = model.site(stage, spec)
        self.mixer: Part = spec.mixer.build(site)
        self.mlp: Part = spec.mlp.build(site)
        self.norms_branch = spec.norms_branch
        self.norms_sum = spec.norms_sum
        self.norms_before = nn.ModuleList(site.norm(model.width) for _ in range(2) if spec.norms_input)
        self.norms_after = nn.ModuleList(
            site.norm(model.width) for _ in range(2) if self.norms_branch or self.norms_sum
        )
        self.steps: Any = nn.ModuleList(SphereStep(site) for _ in range(2) if spec.on_sphere)
        taps = spec.branch_taps
        self.filters = nn.ModuleList(ShortFilter(model.width, taps) for _ in range(2) if taps)
        self.modulation = stage.conditioning.build(model)
        self.scale = stage.conditioning.branch_scale(model)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        factors = self.modulation(rows) if self.modulation else [(None, self.scale)] * 2
        for index, function in enumerate((self.mixer, self.mlp)):
            gain, gate = factors[index]
            if self.steps:
                x = self.steps[index].norm(x, rows)
            branch = self.norms_before[index](x, rows) if self.norms_before else x
            branch = self.filtered(index, function(branch if gain is None else branch * gain, rows), rows)
            if self.norms_branch:
                branch = self.norms_after[index](branch, rows)
            if self.steps:
                branch = self.steps[index](x, branch, rows)
            x = x + (branch if gate is None else branch * gate)
            if self.norms_sum:
                x = self.norms_after[index](x, rows)
        return x

    def filtered(self, index: int, branch: Tensor, rows: Rows) -> Tensor:
        return self.filters[index](branch, rows) if self.filters else branch

    def branch_ends(self) -> list[Tensor]:
        """The parameters that set the size of what the block adds to the state."""
        if self.steps:
            return list(self.steps.parameters())
        if self.norms_branch:  # which leaves none if the norms have no gain
            return list(self.norms_after.parameters())
        return _last_weights(self.mixer) + _last_weights(self.mlp)


def _last_weights(part: Part) -> list[Tensor]:
    """For a part that names none, its last linear map's are a guess that is good enough to start training from."""
    maps = [child for child in part.children() if isinstance(child, Linear)]
    return part.output_weights() or [last.weight for last in maps[-1:]]
