"""Gives a grown model another model's text or drafts. The engine does all its work; only the outcome is replaced."""

from collections.abc import Callable

from looplm import LLM
from looplm.engine.runner import Prediction

Outcome = Callable[[int, int], tuple[int, list[float] | None]]  # (position, loop) -> the right token's rank, scores


def script_text(llm: LLM, text: list[int]) -> None:
    """Make it write `text`, which starts with the prompt, and guess from n-grams alone."""
    logits_of = llm.engine.runner.logits

    def forced(nodes, x):
        logits = logits_of(nodes, x)
        for node, row in zip(nodes, logits, strict=True):
            row[text[node.position + 1]] = 1e4
        return logits

    llm.engine.runner.logits, llm.engine.fitter = forced, None
    if llm.engine.speculator:
        llm.engine.speculator.drafters = lambda *_: []


def script_drafts(llm: LLM, text: list[int], outcome: Outcome) -> None:
    """Put the right token at a given rank of each draft. `text` is what an earlier run wrote, after its prompt."""
    draft = llm.engine.speculator.draft

    def replaced(prediction: Prediction, is_mapped: bool) -> None:
        node, tokens, scores, logits = prediction
        right, (rank, given) = text[node.position + 1], outcome(node.position, node.loop)
        wrong = [token for token in tokens if token != right] + [(right + 1) % llm.spec.vocab_size]
        draft(
            Prediction(node, [*wrong[:rank], right, *wrong[rank:]][: len(tokens)], given or scores, logits), is_mapped
        )

    llm.engine.speculator.draft = replaced
