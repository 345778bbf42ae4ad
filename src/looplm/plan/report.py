"""All the figures of one design, with those of the unlooped and the untied model beside them."""

from bisect import bisect_right
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from looplm.ops.records import LOSSY_CACHES
from looplm.plan.cache import cache_bytes, kv_bytes_per_token
from looplm.plan.flops import block_applications, decoding_flops, training_flops
from looplm.plan.parameters import parameters, weight_bytes
from looplm.plan.training import activation_bytes, training_bytes
from looplm.spec import ModelSpec
from looplm.spec.axes import Frozen, Loops, Size
from looplm.spec.model import describe
from looplm.spec.untied import unlooped, untied
from looplm.util.errors import LooplmError

DEFAULT_CONTEXT = 4096
_BITS = {"float32": 32, "fp32": 32, "bfloat16": 16, "bf16": 16, "int8": 8, "int4": 4}


class Job(Frozen):
    """What the model is to do."""

    context: Size
    memory: Annotated[int, Field(gt=0)]
    prompt: Annotated[int, Field(ge=0)] | None = None  # how much of the context is prompt; by default half
    sequences: Size = 1  # decoded at once
    dtype: Literal["bfloat16", "bf16", "float32", "fp32"] = "bfloat16"
    quantize: Literal["int8", "int4"] | None = None
    expert_bits: Annotated[float, Field(gt=0)] | None = None  # for each weight of experts that stay as they are stored
    cache_dtype: Literal["int8", "residual"] | None = None
    micro_batch: Size = 1
    recompute: bool = False
    backprop_loops: Loops | None = None

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise LooplmError(describe(error)) from None
        if (self.prompt or 0) > self.context:
            raise LooplmError(f"a prompt of {self.prompt} tokens is longer than the context of {self.context}")

    @property
    def number_bytes(self) -> int:
        return _BITS[self.dtype] // 8

    @property
    def cache_number_bytes(self) -> float:
        return LOSSY_CACHES[self.cache_dtype] if self.cache_dtype else self.number_bytes

    @property
    def step(self) -> dict[str, Any]:
        return {"number_bytes": self.number_bytes, "recompute": self.recompute, "backprop_loops": self.backprop_loops}

    def prompt_in(self, context: int) -> int:
        return context // 2 if self.prompt is None else min(self.prompt, context)


def report(spec: ModelSpec, job: Job, loops: int | None = None) -> dict[str, Any]:
    loops = spec.checked_loops(loops)
    if spec.in_place and job.cache_dtype:
        raise LooplmError("cache_dtype is for decoding, and a model that answers in place keeps no cache")
    others = {"unlooped": unlooped(spec), "untied": untied(spec, loops)}
    settings = {"loops": loops, "kv": spec.kv.kind, "vocab_size": spec.vocab_size, "full_context": spec.context}
    settings |= job.model_dump() | {"in_place": spec.in_place}
    return (
        _figures(spec, loops, job)
        | settings
        | {"prompt": job.prompt_in(job.context), "kv_rules": _kv_rules(spec, loops, job)}
        | {name: _figures(other, 1, job) for name, other in others.items()}
    )


def _figures(spec: ModelSpec, loops: int, job: Job) -> dict[str, Any]:
    count = parameters(spec)
    weights = weight_bytes(spec, _BITS[job.quantize or job.dtype], _BITS[job.dtype], job.expert_bits)
    training = training_bytes(spec, job.micro_batch, job.context, loops, **job.step)

    def running(context: int) -> int:
        return weights + job.sequences * _cache(spec, loops, job, context)

    return {
        "parameters": count.total,
        "non_embedding_parameters": count.non_embedding,
        "active_parameters": count.active,
        "block_applications": block_applications(spec, loops),
        "decoding_flops_per_token": decoding_flops(spec, job.context, loops),
        "training_flops_per_token": training_flops(spec, job.context, loops),
        **_cache_figures(spec, loops, job),
        "weight_bytes": weights,
        "decoding_bytes": running(job.context),
        "decoding_fits": running(job.context) <= job.memory,
        "longest_context": bisect_right(range(1, max(spec.context, job.context) + 1), job.memory, key=running),
        "activation_bytes": activation_bytes(spec, job.micro_batch, job.context, loops, **job.step),
        "training_bytes": training,
        "training_fits": training <= job.memory,
    }


def _cache(spec: ModelSpec, loops: int, job: Job, context: int) -> int:
    prompt = job.prompt_in(context)
    return cache_bytes(spec, job.cache_number_bytes, prompt, context - prompt, loops)


def _cache_figures(spec: ModelSpec, loops: int, job: Job) -> dict[str, int]:
    return {
        "kv_bytes_per_token": kv_bytes_per_token(spec, job.cache_number_bytes, loops),
        "cache_bytes": _cache(spec, loops, job, job.context),
        "full_context_cache_bytes": _cache(spec, loops, job, spec.context),
    }


def _kv_rules(spec: ModelSpec, loops: int, job: Job) -> dict[str, dict[str, int]]:
    """Each rule that the design allows. `active` is left out: at full depth it keeps what `per-loop` does."""
    names = ["per-loop", "shared", "shared-window", "last-loop", *(f"modulo:{n}" for n in (2, 4, 8) if n < loops)]
    rules: dict[str, Any] = {name: name for name in names}
    if spec.kv.kind in rules or spec.kv.keeps_prompts_whole:
        rules[spec.kv.kind] = spec.kv  # with its own settings
    found = {}
    for name, rule in rules.items():
        try:
            found[name] = _cache_figures(spec.replace(kv=rule), loops, job)
        except LooplmError:
            continue
    return found
