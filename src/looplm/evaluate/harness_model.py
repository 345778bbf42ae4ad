"""The engine as a model of lm-evaluation-harness. Importing this registers it there as "looplm"."""

import hashlib
import inspect
from collections.abc import Sequence
from itertools import groupby, islice
from time import perf_counter
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from looplm.evaluate.scorer import Scorer
from looplm.llm import LLM
from looplm.llm.results import Result
from looplm.ops.devices import describe, named_device
from looplm.text.stream import TextStream, Turn
from looplm.util.errors import LooplmError, check_count
from looplm.util.progress import in_batches

_REQUESTS_AT_ONCE = 256
# What a task may set, and otherwise gets. As with the harness's own back end, a penalty is the checkpoint's.
_SAMPLING = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": None}
# The engine forms its own batches, which change no result, and never runs a checkpoint's code.
_NO_EFFECT = ("batch_size", "max_batch_size", "trust_remote_code")


@register_model("looplm")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        pretrained: str | LLM,
        loops: int | None = None,
        exit_threshold: float | None = None,
        max_length: int | None = None,
        seed: int = 0,
        contrast: float | None = None,
        adaptive_contrast: bool | None = None,
        **loading: Any,
    ) -> None:
        """`loading` is for `LLM`. The harness puts its own `device` there."""
        super().__init__()
        self.llm = _loaded(pretrained, loading)
        self.llm.engine.prefixes.limit = self.llm.engine.budget // 4  # few-shot examples are long, and often shared
        if not self.llm.tokenizer:
            raise LooplmError("a task needs a tokenizer, and this model has no tokenizer.json")
        check_count("context", max_length, 2, self.llm.spec.context)
        self._text = self.llm.tokenizer
        self._depth = self.llm.spec.checked_loops(loops)
        self._options: dict[str, Any] = {"exit_threshold": exit_threshold, "seed": seed}
        self._options |= {"contrast": contrast, "adaptive_contrast": adaptive_contrast}
        self.scorer = Scorer(self.llm, [self._depth], **self._options)  # a sweep gives one that its depths share
        self._prefix = self._text.prefix_ids  # BOS, where the tokenizer adds it
        self._thinks = False
        self.max_length = max_length or self.llm.spec.context
        self.tokens = 0  # scored or generated
        self.loops = 0  # summed over those
        self._generating_seconds = 0.0
        self.prompts: list[list[int]] = []

    @property
    def eot_token_id(self) -> int:
        return min(self._text.eos_ids, default=0)

    @property
    def prefix_token_id(self) -> int:
        files = self._text.files
        bos = files.named_tokens.get("bos_token")
        bos_id = files.backend.token_to_id(bos) if bos else None
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        """The harness caches chat prompts under this name, so it must tell templates apart."""
        files = self._text.files
        return "looplm-" + hashlib.sha256(repr((files.templates, files.named_tokens)).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the run. `apply_chat_template` is not told a name, so none can be chosen."""
        if isinstance(chat_template, str) and chat_template != "default":
            raise LooplmError(f"only the model's default chat template can be applied, not {chat_template!r:.40}")
        return self._text.files.templates.get("default") if chat_template else None

    @property
    def seconds(self) -> float:
        """In the engine."""
        return self._generating_seconds + self.scorer.seconds[self._depth]

    def get_model_info(self) -> dict[str, Any]:
        return {
            "mean_depth": self.loops / max(1, self.tokens),
            "prefill": "the depth and exits of decoding",
            "running_on": self.llm.running_on,
        }

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._text.encode(string)
        bare = ids[len(self._prefix) :]
        return bare if add_special_tokens is False or bare[:1] == self._prefix[:1] else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self._thinks = bool(self._text.think_ids) or self._text.can_think
        if add_generation_prompt:
            return self._text.decode(self._text.encode_chat(chat_history))
        return self.apply_chat_template(chat_history[:-1]) + chat_history[-1]["content"]

    def _count(self, loops: Sequence[int], prompt: list[int]) -> None:
        self.tokens += len(loops)
        self.loops += sum(loops)
        if len(self.prompts) < 8 and prompt not in self.prompts:
            self.prompts.append(prompt)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        texts = [(context + ending)[-self.max_length - 1 :] for _, context, ending in requests]
        starts = [len(text) - len(ending) for text, (_, _, ending) in zip(texts, requests, strict=True)]
        if min(starts, default=1) < 1:
            raise LooplmError(f"the task scores an answer that is longer than the context of {self.max_length} tokens")
        answers = [(0.0, True)] * len(texts)
        order = [index for index in range(len(texts)) if starts[index] < len(texts[index])]
        order.sort(key=texts.__getitem__)
        for batch in in_batches(order, _REQUESTS_AT_ONCE, "scoring"):  # neighbours share their prefix
            scored = self.scorer.at(self._depth, [(texts[index], starts[index]) for index in batch])
            for index, scores in zip(batch, scored, strict=True):
                answers[index] = float(scores.logprobs.sum()), bool(scores.likeliest.all())
                self._count(scores.loops.tolist(), texts[index][: starts[index]])
                key = requests[index][0]
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, answers[index])
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        flat = [(None, *make_disjoint_window(window)) for document in windows for window in document]
        scores = iter(self._loglikelihood_tokens(flat))
        totals = [sum(score for score, _ in islice(scores, len(document))) for document in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def _answer(self, prompt: list[int], result: Result) -> str:
        """In a turn of typed messages, no text marks the end of the reasoning."""
        if not (self._thinks and self._text.message_tokens):
            return result.text
        turn = TextStream(self._text, prompt, turn=Turn())
        return turn.push_all(result.token_ids).text + turn.flush().text

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = [""] * len(requests)
        order = sorted(range(len(requests)), key=lambda index: (repr(requests[index].args[1]), requests[index].args[0]))
        for given, alike in groupby(order, key=lambda index: requests[index].args[1]):
            options, until = self._generation(given)
            room = self.max_length - options["max_tokens"]
            for batch in in_batches(list(alike), _REQUESTS_AT_ONCE, "generating"):
                prompts = [self.tok_encode(requests[i].args[0])[-room:] or [self.prefix_token_id] for i in batch]
                samples = [index if options["temperature"] else 0 for index in batch]
                start = perf_counter()
                results = self.llm.complete(
                    [self.llm.prepare(ids, sample=n, **options) for ids, n in zip(prompts, samples, strict=True)]
                )
                self._generating_seconds += perf_counter() - start
                for index, prompt, result in zip(batch, prompts, results, strict=True):
                    think_end = "</think>" if self._thinks else None
                    answers[index] = postprocess_generated_text(self._answer(prompt, result), until, think_end)
                    self._count(result.loops, prompt)
                    self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
        return answers

    def _generation(self, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A task's settings as the engine's, and its stop strings."""
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        until = [stop for stop in settings.pop("until") if stop]
        tokens = settings.pop("max_gen_toks")
        if settings.pop("do_sample"):
            settings.setdefault("temperature", 1.0)
        for key, value in settings.items():
            if key not in _SAMPLING and (key, value) != ("num_beams", 1):
                raise LooplmError(f"the task generates with {key}={value}, which looplm does not apply")
        if tokens >= self.max_length:
            raise LooplmError(f"the task generates {tokens} tokens in a context of {self.max_length}; lower max_tokens")
        sampling = {key: settings.get(key, default) for key, default in _SAMPLING.items()}
        # A stop string must not end the reasoning, so there the answer is cut afterwards.
        stop = [] if self._thinks else until
        return sampling | self._options | {"loops": self._depth, "max_tokens": tokens, "stop": stop}, until


def _loaded(pretrained: str | LLM, given: dict[str, Any]) -> LLM:
    loading = {key: value for key, value in given.items() if key not in _NO_EFFECT and value is not None}
    if loading.get("dtype") == "auto":  # as the harness calls the checkpoint's own
        del loading["dtype"]
    if isinstance(pretrained, LLM):
        if "device" in loading and pretrained.running_on.startswith(describe(named_device(loading["device"]))):
            del loading["device"]
        if loading:
            raise LooplmError(f"{', '.join(loading)} cannot change an LLM that is already loaded")
        return pretrained
    known = list(inspect.signature(LLM).parameters)[1:]
    for key in loading:
        if key not in known:
            others = f"loops, exit_threshold, contrast, adaptive_contrast, max_length, seed, {', '.join(known)}"
            raise LooplmError(f"the looplm back end has no argument {key!r:.40}; it has {others}")
    return LLM(pretrained, **loading)
