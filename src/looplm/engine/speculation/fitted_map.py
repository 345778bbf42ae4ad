"""Drafts from a loop that was never trained to predict, through a map to the state that it is expected to end with.

`head` applies the maps. They come from `looplm tune`, or else are fitted while the engine runs.
"""

from looplm.engine.node import Node
from looplm.engine.speculation.early_loop import EarlyLoopDrafter
from looplm.engine.speculation.fitting import Fitter
from looplm.engine.speculation.head import DraftHead
from looplm.engine.speculation.tree import Tree


class FittedMapDrafter(EarlyLoopDrafter):
    trust = 0.8

    def __init__(self, tree: Tree, head: DraftHead) -> None:
        super().__init__(tree)
        self.head = head
        self.fitter: Fitter | None = None  # while maps are still being fitted to what the engine computes

    def sharpness(self, loop: int) -> float:
        return 0.5

    def reads(self, node: Node) -> bool:
        return self.head.has_map(node.loop)

    def refit(self, seconds: float) -> None:
        """Count a step of decoding, and take better maps when they are due."""
        if not self.fitter:
            return
        maps = self.fitter.refit_when_due(seconds)
        if maps is not None:
            self.head.use_maps(maps)
            self.forget_rates()
        if self.fitter.is_done:
            self.fitter = None

    def forget_rates(self) -> None:
        """Call it when the maps have changed."""
        self.tree.rates.forget("draft", "mend")
