"""Applies the server's settings to a request in any protocol. It touches no engine state, so it runs on any thread."""

from typing import Any, NamedTuple

from looplm.llm import LLM
from looplm.llm.chat import can_switch_thinking, prepare_chat, takes_effort
from looplm.llm.options import ChatOptions
from looplm.llm.results import Transcript
from looplm.serve import unsupported
from looplm.serve.bodies import Body, Sampling, TemplateFields
from looplm.serve.errors import ApiError
from looplm.serve.log import Ignored
from looplm.serve.settings import Settings
from looplm.spec.axes import MAX_LOOPS
from looplm.util.errors import ContextFullError, LooplmError

COUNTED_TOKENS = 200_000  # counting goes on past the context, since clients count to learn that they are past it
_RESERVED_VARIABLES = ("messages", "tools")
_LEFT_OUT = -1  # as llama.cpp's clients write it
_MAY_BE_LEFT_OUT = ("seed", "max_tokens")


class Chat(NamedTuple):
    """A request in the shapes of `LLM.chat`."""

    messages: list[dict[str, Any]]
    options: dict[str, Any]  # those that its protocol spells in a way of its own; None counts as left out


class Translator:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        if not llm.tokenizer:
            raise LooplmError("a server answers in text, and this model has no tokenizer.json")
        self.llm = llm
        self.tokenizer = llm.tokenizer
        self._settings = settings
        self.loops = settings.defaults.get("loops", llm.spec.loops)
        self.trained_loops = llm.spec.trained_loops or (llm.spec.loops, llm.spec.loops)
        self.max_loops = min(MAX_LOOPS, settings.max_loops or max(self.loops, 4 * self.trained_loops[1]))
        if self.loops > self.max_loops:
            raise LooplmError(f"the default depth, {self.loops}, is over the limit of {self.max_loops}; lower --loops")
        self.can_switch_thinking = can_switch_thinking(self.tokenizer)
        self.takes_effort = takes_effort(self.tokenizer)
        self.name = settings.name
        self.ignored = Ignored()

    def chat(self, body: TemplateFields, chat: Chat) -> Transcript:
        return self.llm.prepare(chat.messages, **self._chat_options(body, chat))

    def count(self, body: TemplateFields, chat: Chat) -> int:
        """The tokens of its prompt."""
        options = ChatOptions.merged({}, self._chat_options(body, chat))
        context = self.llm.spec.context
        try:
            return len(prepare_chat(self.tokenizer, max(context, COUNTED_TOKENS), chat.messages, options).prompt)
        except ContextFullError:
            message = f"the messages are too far past the model's context of {context} tokens to be counted"
            raise ContextFullError(message, context) from None

    def options(self, body: Body, own: dict[str, Any], default_tokens: int | None = None) -> dict[str, Any]:
        """For `LLM`. `own` has those that the protocol spells in a way of its own."""
        self._check(body)
        given = body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        for name in _MAY_BE_LEFT_OUT:
            if given.get(name) == _LEFT_OUT:
                del given[name]
        if body.top_p == 0:
            given |= {"top_p": 1, "top_k": 1}
        if body.logit_bias:
            given["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
        given |= {name: value for name, value in own.items() if value is not None}
        # A limit that the client did not ask for shrinks to fit.
        return {"max_tokens": default_tokens, "cap_tokens": "max_tokens" not in given} | self._settings.defaults | given

    def _chat_options(self, body: TemplateFields, chat: Chat) -> dict[str, Any]:
        for name in body.chat_template_kwargs:
            if name in _RESERVED_VARIABLES or name.endswith("_token"):
                raise ApiError(400, f"chat_template_kwargs may not set {name!r:.60}", "chat_template_kwargs")
        switches = body.model_dump(include={"enable_thinking", "append_system"}, exclude_none=True)
        variables = {"append_system": self._settings.append_system} | body.chat_template_kwargs
        return self.options(body, chat.options | switches | {"template_options": variables})

    def _check(self, body: Body) -> None:
        if not self._settings.any_name and body.model not in (None, self.name):
            raise unknown_model(body.model, self._settings)
        loops = body.loops or self.loops
        if loops > self.max_loops:
            raise ApiError(400, f"loops is at most {self.max_loops} on this server, not {loops!r:.40}", "loops")
        for name, value in body.unlisted():
            if refusal := unsupported.refusal(name, value):
                raise ApiError(400, refusal, name, "unsupported_parameter")
            if not unsupported.is_known(name):
                self.ignored.note("unknown field", name)


def unknown_model(name: str | None, settings: Settings) -> ApiError:
    return ApiError(404, f"this server has the model {settings.name!r}, not {name!r:.80}", "model", "model_not_found")
