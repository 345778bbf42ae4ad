"""The choices of one request as a completion, or as its chunks."""

import time
import uuid
from collections.abc import Sequence

from looplm.serve.completions.bodies import ChatBody, ChoicesBody
from looplm.serve.completions.choices import Choice
from looplm.serve.encoding import Json, to_json, to_json_gently
from looplm.serve.errors import ApiError
from looplm.serve.reply import Encode, News, Reply
from looplm.serve.usage import Usage

_DONE = "data: [DONE]\n\n"


class ChoicesReply(Reply):
    def __init__(self, body: ChoicesBody, model: str, choices: Sequence[Choice]) -> None:
        super().__init__([choice.transcript for choice in choices])
        self._choices = choices
        prefix = "cmpl"
        kind = "text_completion"
        if isinstance(body, ChatBody):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self._streams_usage = body.stream_options.include_usage
        # Encoded once, since sending takes the engine's cores.
        event_head = self._head | ({"usage": None} if self._streams_usage else {})
        self._event_start = f'data: {to_json(event_head)[:-1]},"choices":['

    def whole(self) -> str:
        wholes = ({"index": index} | choice.whole() for index, choice in enumerate(self._choices))
        choices = ",".join(map(to_json_gently, wholes))
        return f'{to_json(self._head)[:-1]},"choices":[{choices}],"usage":{to_json(self._usage())}}}'

    def opening(self) -> str:
        parts = ((index, part) for index, choice in enumerate(self._choices) for part in choice.opening())
        return "".join(self._event(index, part, to_json) for index, part in parts)

    def events(self, batch: list[News], encode: Encode) -> str:
        parts = ((index, part) for index, chunk, ended in batch for part in self._choices[index].parts(chunk, ended))
        return "".join(self._event(index, part, encode) for index, part in parts)

    def closing(self) -> str:
        if not self._streams_usage:
            return _DONE
        return f"data: {to_json(self._head | {'choices': [], 'usage': self._usage()})}\n\n{_DONE}"

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.openai_body())}\n\n{_DONE}"

    def keep_alive(self) -> str:
        return ": waiting\n\n"

    def has_much_to_say(self, batch: list[News]) -> bool:
        return any(self._choices[news.choice].has_much_to_say for news in batch)

    def _event(self, index: int, part: Json, encode: Encode) -> str:
        return f"{self._event_start}{encode({'index': index} | part)}]}}\n\n"

    def _usage(self) -> Json:
        usage = Usage.of(self.transcripts)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            "mean_depth": usage.mean_depth,
        }
