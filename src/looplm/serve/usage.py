"""The counts that each protocol reports under names of its own."""

from dataclasses import dataclass

from looplm.llm.results import Transcript


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int  # of the prompt's tokens
    generated: int
    reasoning: int  # of the generated ones
    mean_depth: float | None

    @classmethod
    def of(cls, transcripts: list[Transcript]) -> Usage:
        results = [each.result for each in transcripts]
        # A prompt counts once, however many samples it has.
        firsts = [each.result for each in transcripts if each.sequence.request.sample == 0]
        generated = sum(len(each.token_ids) for each in results)
        return cls(
            prompt=sum(each.prompt_tokens for each in firsts),
            cached=sum(each.stats.cached_tokens for each in firsts),
            generated=generated,
            reasoning=sum(each.reasoning_tokens for each in results),
            mean_depth=sum(sum(each.loops) for each in results) / generated if generated else None,
        )
