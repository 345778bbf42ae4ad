"""An answer as Anthropic's message, or as its events."""

import json

from looplm.llm.results import Transcript
from looplm.serve.blocks import Block, BlocksReply, new_id
from looplm.serve.encoding import Json
from looplm.serve.errors import ApiError
from looplm.serve.usage import Usage

_SIGNATURE = "unsigned"  # clients send back only thinking that has one
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlocksReply):
    def __init__(self, model: str, transcript: Transcript) -> None:
        super().__init__(transcript)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}

    def opening(self) -> str:
        usage = {"input_tokens": self.result.prompt_tokens, "output_tokens": 0}  # the last event tells the cached part
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return self.written([{"type": "message_start", "message": message}])

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def extended(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: text})]

    def closed(self, block: Block, is_last: bool) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def final(self) -> Json:
        return self._head | {"content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def failure(self, error: ApiError) -> str:
        return self.written([error.anthropic_body()])

    def keep_alive(self) -> str:
        return self.written([{"type": "ping"}])

    def _ending(self) -> Json:
        result = self.result
        assert result.finish_reason
        if result.stop_string and not result.tool_calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_string}
        return {"stop_reason": _STOP_REASONS[result.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = Usage.of(self.transcripts)
        return {
            "input_tokens": usage.prompt - usage.cached,  # clients add up the three counts of input
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
            "mean_depth": usage.mean_depth,
        }


def _content(block: Block) -> Json:
    """As far as it has got."""
    if block.call:
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call["id"], "name": block.call["function"]["name"], "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
