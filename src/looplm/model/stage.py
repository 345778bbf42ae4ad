"""A stage: blocks, and one pass of rows through them. It keeps nothing between calls."""

from torch import Tensor, nn

from looplm.model.block import Block
from looplm.model.carry import CARRIES
from looplm.model.conditioning import add_step_code
from looplm.model.halting import HALTINGS
from looplm.model.layers import Norm
from looplm.model.rows import Rows, State
from looplm.spec import ModelSpec, StageSpec
from looplm.spec.axes import RandomStateCarry


class Stage(nn.Module):
    def __init__(self, model: ModelSpec, spec: StageSpec, final_norm: Norm | None) -> None:
        super().__init__()
        self.spec = spec
        self.carry = CARRIES[spec.carry.kind](model)
        self.blocks = nn.ModuleList(Block(model, spec, index) for index in range(len(spec.mixers)))
        self.halting = HALTINGS[spec.halting.kind](model)
        self.output_norm = final_norm if isinstance(spec.carry, RandomStateCarry) and spec.carry.norm_output else None

    def begin(self, x: Tensor, noise: Tensor, rows: Rows) -> State:
        return self.carry.begin(x, noise, rows) | self.halting.begin(x, rows)

    def forward(self, state: State, rows: Rows) -> State:
        hidden = self.carry.enter(state, rows)
        if self.spec.conditioning.kind == "step-code":
            hidden = add_step_code(hidden, rows)
        for block in self.blocks:
            hidden = block(hidden, rows)
        return state | self.halting.update(state, self.carry.leave(state, hidden, rows), rows)

    def finish(self, state: State, rows: Rows) -> Tensor:
        """What the next stage sees if the rows leave with this state."""
        x = self.carry.finish(self.halting.readout(state), rows)
        return self.output_norm(x, rows) if self.output_norm else x
