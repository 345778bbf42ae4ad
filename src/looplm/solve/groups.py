"""Several samples of one prompt, which the engine reads once for them all."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from looplm.engine import Sequence
from looplm.llm.results import Transcript
lazy from looplm.llm import LLM, Messages, Prompt

UNFILTERED: dict[str, Any] = {  # whatever the checkpoint's defaults are
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
}
_SAMPLES_AT_ONCE = 64


class Group:
    """The samples share a seed, and with it the initial states of all the prompt but its last token.

    A prompt that attends both ways is shared whole.
    """

    def __init__(self, llm: LLM, prompt: Prompt | Messages, samples: Iterable[int], **options: Any) -> None:
        self.samples = [llm.prepare(prompt, sample=index, **options) for index in samples]
        self.leader: Transcript | None = None
        request = self.samples[0].sequence.request
        shared = request.prompt if llm.engine.spec.prefix_lm else request.prompt[:-1]
        if len(self.samples) > 1 and shared:
            reading = replace(request, prompt=shared, max_tokens=0, sample=0, steering=None, logprobs=None)
            leader = Sequence(reading)
            leader.leads = True
            self.leader = Transcript(leader, None)
            for sample in self.samples:
                sample.sequence.leader = leader


def complete(llm: LLM, groups: Iterable[Group]) -> None:
    """All in one batch. Requests start in order, so several prompts go first, while the prefix cache holds them."""
    order: list[Transcript] = []
    samples: list[Transcript] = []
    held = 0  # bytes
    for group in groups:
        size = llm.engine.bytes_needed(group.leader.sequence.request) if group.leader else 0
        if len(samples) >= _SAMPLES_AT_ONCE or held + size > llm.engine.prefixes.limit // 4:
            order += samples
            samples = []
            held = 0
        order += [group.leader] if group.leader else []
        samples += group.samples
        held += size
    llm.complete(order + samples)
