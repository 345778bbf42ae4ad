"""The engine as a model of lm-evaluation-harness. Importing this registers it there as "looplm"."""

from collections.abc import Sequence
from itertools import groupby, islice
from time import perf_counter
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from looplm.evaluate.measurement import check_count, in_batches
from looplm.evaluate.scorer import Scorer
from looplm.llm import LLM
from looplm.util.errors import LooplmError

_REQUESTS_AT_ONCE = 256
# What a task may set, and otherwise gets. As with the harness's own back end, a penalty is the checkpoint's.
_SAMPLING = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": None}


@register_model("looplm")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        pretrained: str | LLM,
        loops: int | None = None,
        exit_threshold: float | None = None,
        max_length: int | None = None,
        seed: int = 0,
        **loading: Any,
    ) -> None:
        """`loading` is for `LLM`. Of the harness's own arguments, the engine needs no batch size or device."""
        super().__init__()
        loading = {
            key: value for key, value in loading.items() if key not in ("batch_size", "max_batch_size", "device")
        }
        if isinstance(pretrained, LLM) and loading:
            raise LooplmError(f"{', '.join(loading)} cannot change an LLM that is already loaded")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **loading)
        self.llm.engine.prefixes.limit = self.llm.engine.budget // 4  # few-shot examples are long, and often shared
        if not self.llm.tokenizer:
            raise LooplmError("a task needs a tokenizer, and this model has no tokenizer.json")
        check_count("context", max_length, 2, self.llm.spec.context)
        self._text = self.llm.tokenizer
        self._depth, self._options = (
            self.llm.spec.checked_loops(loops),
            {"exit_threshold": exit_threshold, "seed": seed},
        )
        self.scorer = Scorer(self.llm, [self._depth], **self._options)  # a sweep gives one that its depths share
        self._prefix, self._thinks = self._text.encode(""), False
        self.max_length = max_length or self.llm.spec.context
        self.tokens = self.loops = 0  # scored or generated, and their depths' sum
        self._generating_seconds = 0.0
        self.prompts: list[list[int]] = []

    @property
    def eot_token_id(self) -> int:
        return min(self._text.eos_ids, default=0)

    @property
    def prefix_token_id(self) -> int:
        backend, named, _ = self._text.files
        bos_id = backend.token_to_id(named["bos_token"]) if "bos_token" in named else None
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        return f"looplm-{self._text.size}"

    @property
    def seconds(self) -> float:
        """In the engine."""
        return self._generating_seconds + self.scorer.seconds[self._depth]

    def get_model_info(self) -> dict[str, Any]:
        return {"mean_depth": self.loops / max(1, self.tokens), "prefill": "the depth and exits of decoding"}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._text.encode(string)
        bare = ids[len(self._prefix) :]
        return bare if add_special_tokens is False or bare[:1] == self._prefix[:1] else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self._thinks = self._text.has_think_tags
        if add_generation_prompt:
            return self._text.decode(self._text.encode_chat(chat_history))
        return self.apply_chat_template(chat_history[:-1]) + chat_history[-1]["content"]

    def _count(self, loops: Sequence[int], prompt: list[int]) -> None:
        self.tokens, self.loops = self.tokens + len(loops), self.loops + sum(loops)
        self.prompts += [prompt] if len(self.prompts) < 8 and prompt not in self.prompts else []

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        texts = [(context + ending)[-self.max_length - 1 :] for _, context, ending in requests]
        starts = [len(text) - len(ending) for text, (_, _, ending) in zip(texts, requests, strict=True)]
        if min(starts, default=1) < 1:
            raise LooplmError(f"the task scores an answer that is longer than the context of {self.max_length} tokens")
        answers = [(0.0, True)] * len(texts)
        order = sorted(
            (index for index in range(len(texts)) if starts[index] < len(texts[index])), key=texts.__getitem__
        )
        for batch in in_batches(order, _REQUESTS_AT_ONCE, "scoring"):  # neighbours share their prefix
            scored = self.scorer.at(self._depth, [(texts[index], starts[index]) for index in batch])
            for index, scores in zip(batch, scored, strict=True):
                answers[index] = float(scores.logprobs.sum()), bool(scores.likeliest.all())
                self._count(scores.loops.tolist(), texts[index][: starts[index]])
                if (key := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, answers[index])
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        flat = [(None, *make_disjoint_window(window)) for document in windows for window in document]
        scores = iter(self._loglikelihood_tokens(flat))
        return [sum(score for score, _ in islice(scores, len(document))) for document in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = [""] * len(requests)
        order = sorted(range(len(requests)), key=lambda index: (repr(requests[index].args[1]), requests[index].args[0]))
        for given, alike in groupby(order, key=lambda index: requests[index].args[1]):
            options, until = self._generation(given)
            room = self.max_length - options["max_tokens"]
            for batch in in_batches(list(alike), _REQUESTS_AT_ONCE, "generating"):
                prompts = [self.tok_encode(requests[i].args[0])[-room:] or [self.prefix_token_id] for i in batch]
                start, samples = perf_counter(), [index if options["temperature"] else 0 for index in batch]
                results = self.llm.complete(
                    [self.llm.prepare(ids, sample=n, **options) for ids, n in zip(prompts, samples, strict=True)]
                )
                self._generating_seconds += perf_counter() - start
                for index, prompt, result in zip(batch, prompts, results, strict=True):
                    answers[index] = postprocess_generated_text(
                        result.text, until, "</think>" if self._thinks else None
                    )
                    self._count(result.loops, prompt)
                    self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
        return answers

    def _generation(self, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A task's settings as the engine's, and its stop strings."""
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        until, tokens = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
        if settings.pop("do_sample"):
            settings.setdefault("temperature", 1.0)
        if lost := [
            key for key, value in settings.items() if key not in _SAMPLING and (key, value) != ("num_beams", 1)
        ]:
            raise LooplmError(f"the task generates with {lost[0]}={settings[lost[0]]}, which looplm does not apply")
        if tokens >= self.max_length:
            raise LooplmError(f"the task generates {tokens} tokens in a context of {self.max_length}; lower max_tokens")
        sampling = {key: settings.get(key, default) for key, default in _SAMPLING.items()}
        # A stop string must not end the reasoning, so there the answer is cut afterwards.
        stop = [] if self._thinks else until
        return sampling | self._options | {"loops": self._depth, "max_tokens": tokens, "stop": stop}, until
