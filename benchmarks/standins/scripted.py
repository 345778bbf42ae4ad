"""Gives a grown model another model's text or drafts. The engine does all its work; only the outcome is replaced."""

from collections.abc import Callable

from looplm import LLM

# (position, loop) -> the right token's rank, and the scores if they are to be replaced too
type Outcome = Callable[[int, int], tuple[int, list[float] | None]]


def script_text(llm: LLM, text: list[int]) -> None:
    """Make it write `text`, which starts with the prompt, and guess from n-grams alone."""
    logits_of = llm.engine.predictor.head.logits

    def forced(nodes, x):
        logits = logits_of(nodes, x)
        for node, row in zip(nodes, logits, strict=True):
            row[text[node.position + 1]] = 1e4
        return logits

    llm.engine.predictor.head.logits = forced
    if speculator := llm.engine.scheduler.speculator:
        speculator.fitted_map.fitter = None
        speculator.worth_reading = lambda *_: []


def script_drafts(llm: LLM, text: list[int], outcome: Outcome) -> None:
    """Put the right token at a given rank of each draft. `text` is what an earlier run wrote, after its prompt."""
    draft = llm.engine.scheduler.speculator.draft

    def replaced(node, tokens: list[int], scores: list[float]) -> None:
        right = text[node.position + 1]
        rank, given = outcome(node.position, node.loop)
        wrong = [token for token in tokens if token != right] + [(right + 1) % llm.spec.vocab_size]
        draft(node, [*wrong[:rank], right, *wrong[rank:]][: len(tokens)], given or scores)

    llm.engine.scheduler.speculator.draft = replaced


def script_agreement(llm: LLM, text: list[int], agrees: Callable[[int, int], bool]) -> None:
    """Make it write `text`, and draft the right token where `agrees(position, loop)`. A wrong draft looks as sure."""
    logits_of = llm.engine.predictor.head.logits

    def forced(nodes, x):
        logits = logits_of(nodes, x)
        for node, row in zip(nodes, logits, strict=True):
            is_wrong = node.only_drafts and not agrees(node.position, node.loop)
            row[text[node.position + 1] - is_wrong] = 1e4
        return logits

    llm.engine.predictor.head.logits = forced
    llm.engine.scheduler.speculator.ngrams.is_on = False
