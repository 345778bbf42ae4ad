"""What every drafter is: something that offers the tree guesses, at the moments that suit it."""

from looplm.engine.node import Node
from looplm.engine.speculation.tree import Tree


class Drafter:
    """A subclass overrides the moments that it needs. Nothing that it offers can change a token."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def on_start(self, node: Node) -> None:
        """A node is likely enough to enter the model. For guesses that cost nothing."""

    def before_pass(self, starting: list[Node]) -> bool:
        """For guesses that cost time, below nodes that are about to enter. While it returns True, it is asked again."""
        return False

    def reads(self, node: Node) -> bool:
        """Whether it drafts from what this node, which is still in the loop, would predict now."""
        return False

    def reading_chance(self, node: Node) -> float:
        """That this prediction gives a right guess which is not there yet."""
        raise NotImplementedError

    def reading_gain(self, node: Node) -> float:
        """The seconds that it expects to save with that prediction."""
        raise NotImplementedError

    def on_prediction(self, node: Node, tokens: list[int], scores: list[float]) -> None:
        """That prediction: the sampler's choice and its runners-up."""
        raise NotImplementedError

    def on_commit(self, node: Node) -> None:
        """A token with exposed visits has been committed."""
