"""An answer as OpenAI's response, or as its events."""

import time
from collections.abc import Iterable
from itertools import count

from looplm.llm.results import Transcript
from looplm.serve.blocks import Block, BlocksReply, new_id
from looplm.serve.encoding import Json, to_json_gently
from looplm.serve.errors import ApiError
from looplm.serve.reply import Encode
from looplm.serve.responses.bodies import ResponsesBody
from looplm.serve.responses.kept import KeptItems
from looplm.serve.responses.tools import Tools
from looplm.serve.usage import Usage

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "store", "truncation"}
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# By the type of an item: what its events are called, and the key of its text.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponseReply(BlocksReply):
    def __init__(self, body: ResponsesBody, model: str, transcript: Transcript, tools: Tools, kept: KeptItems) -> None:
        super().__init__(transcript)
        self._tools = tools
        self._kept = kept if body.store else None
        self._numbers = count()
        self._done: list[Json] = []
        self._item: Json = {}  # the open one; a call is whole from the start
        temperature, _, top_p, _ = transcript.sequence.request.rule
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "previous_response_id": None,
            "temperature": temperature,
            "top_p": top_p,
            "metadata": body.metadata or {},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "text": body.text.model_dump(by_alias=True),
            "tools": [tool.model_dump() for tool in tools.offered],
            **body.model_dump(include=_ECHOED),
        }

    def written(self, events: Iterable[Json], encode: Encode = to_json_gently) -> str:
        return super().written((event | {"sequence_number": next(self._numbers)} for event in events), encode)

    def opening(self) -> str:
        return self.written([{"type": "response.created", "response": self._head}]) + self.keep_alive()

    def keep_alive(self) -> str:
        return self.written([{"type": "response.in_progress", "response": self._head}])

    def opened(self, block: Block) -> list[Json]:
        fields = self._item_fields(block)
        self._item = {"id": new_id(_ID_PREFIXES[fields["type"]]), "status": "in_progress"} | fields
        _, key = _STREAMS[fields["type"]]
        empty = self._item | {key: ""} if block.call else self._item
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": empty}]
        if not block.call:
            events.append({"type": "response.content_part.added", **self._place(block), "part": _part(block)})
        return events

    def extended(self, block: Block, text: str) -> list[Json]:
        _, key = _STREAMS[self._item["type"]]
        return [self._text_event(block, "delta") | {"delta": self._item[key] if block.call else text}]

    def closed(self, block: Block, is_last: bool) -> list[Json]:
        is_cut = is_last and not block.call and self.result.finish_reason == "length"
        item = self._item | {"status": "incomplete" if is_cut else "completed"}
        _, key = _STREAMS[item["type"]]
        events = [self._text_event(block, "done") | {key: item[key] if block.call else block.text}]
        if not block.call:
            item["content"] = [_part(block)]
            events.append({"type": "response.content_part.done", **self._place(block), "part": _part(block)})
        self._done.append(item)
        if self._kept:
            self._kept.add(item)
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def final(self) -> Json:
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if self.result.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._head | ending | {"output": self._done, "usage": self._usage()}

    def last_events(self) -> list[Json]:
        response = self.final()
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error" if error.status_code >= 500 else "invalid_prompt", "message": error.detail}
        response = self._head | {"status": "failed", "error": cause, "output": self._done}
        # OpenAI's client raises an exception only for an event with the key `error`.
        alarm = {"type": "error", "param": None, **cause, **error.openai_body()}
        return self.written([alarm, {"type": "response.failed", "response": response}])

    def _item_fields(self, block: Block) -> Json:
        if block.call:
            return {"call_id": block.call["id"]} | self._tools.call_fields(block.call["function"])
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        return {"type": "message", "role": "assistant", "content": []}

    def _text_event(self, block: Block, stage: str) -> Json:
        name, _ = _STREAMS[self._item["type"]]
        event = {"type": f"{name}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.kind == "text" else event

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item["id"], "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _usage(self) -> Json:
        usage = Usage.of(self.transcripts)
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
            "mean_depth": usage.mean_depth,
        }


def _part(block: Block) -> Json:
    """As far as it has got."""
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
