"""The identities that every design obeys, ours and yours. `check` holds a design to all of them.

Each compares two ways of computing one thing, in float32 on the CPU, and raises AssertionError where they differ.
"""

import copy
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from looplm import plan
from looplm.checkpoint.model import Model, build, load
from looplm.data import Batch
from looplm.llm import LLM
from looplm.model.rows import Rows
from looplm.ops import reference
from looplm.plan.flops import forward_flops
from looplm.spec import ModelSpec
from looplm.train.methods import Objective, own_method
from looplm.train.objective import NextToken
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError, LooplmWarning

type Open = Callable[..., LLM]  # called as `LLM` is

_LEAST_CONTEXT = 128
_LEAST_VOCAB = 8
_SAMPLED: dict[str, Any] = {"temperature": 0.6, "seed": 3, "ignore_eos": True}


def check(
    design: str | Path | ModelSpec, objective: Objective | str | dict[str, Any] | None = None, **changes: Any
) -> None:
    """`design` and `changes` are as for `looplm.build`; keep the model small. `objective` replaces its own."""
    model = lively(design, **changes)
    model.spec.require_kind(in_place=False)
    if model.spec.context < _LEAST_CONTEXT or model.spec.vocab_size < _LEAST_VOCAB:
        raise LooplmError(f"the identities need a context of {_LEAST_CONTEXT} and {_LEAST_VOCAB} tokens, at least")
    for identity in IDENTITIES:
        try:
            if identity is the_loss_does_not_depend_on_the_batch_or_on_recomputing:
                identity(model, objective)
            else:
                identity(model)
        except AssertionError as error:
            raise AssertionError(f"{identity.__name__}: {error}") from error


def lively(design: str | Path | ModelSpec, seed: int = 0, **changes: Any) -> Model:
    """A model with noise on every parameter, so that gates and adapters that start at zero do something."""
    model = build(design, seed, **changes)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            scale = 0.2 if parameter.ndim == 1 and "halting" not in name else 0.03
            parameter.add_(scale * torch.randn(parameter.shape, generator=generator))
    return model


def _on_cpu(model: Model | Path, **options: Any) -> LLM:
    return LLM(model, device="cpu", **options)


# The module


def the_plan_counts_the_parameters_and_the_flops(model: Model) -> None:
    spec = model.spec
    stored = sum(parameter.numel() for parameter in model.parameters())
    _same(plan.parameters(spec).total, stored, "the planned and the stored parameters")
    length = 32

    def counted(rows: int) -> int:
        unpadded_experts = patch.object(reference, "grouped_products", reference.separate_products)
        with sdpa_kernel(SDPBackend.MATH), unpadded_experts, FlopCounterMode(display=False) as counter:
            model(_ids(model, rows, length), exit_threshold=spec.halting.never_threshold)
        return counter.get_total_flops()

    # Plain attention multiplies every pair of positions. One more row leaves out what is done once a call.
    reads = spec.loops if spec.halting.reads_logits else 1
    planned = length * forward_flops(spec, spec.loops, reads, lambda _: length, length)
    _same(planned, counted(2) - counted(1), "the planned and the counted FLOPs")


@torch.no_grad()
def no_logit_depends_on_later_tokens_batch_mates_or_padding(model: Model) -> None:
    ids = _ids(model, 3, 20)
    together = model(ids).logits
    _require(torch.equal(model(ids).logits, together), "two calls give different logits")
    _close(model(ids[1:2, :9]).logits[0], together[1, :9], "a row's start, alone and in a batch")
    mask = torch.arange(20) >= torch.tensor([[0], [19], [6]])
    padded = model(ids, attention_mask=mask).logits
    for row in range(3):
        _close(padded[row, mask[row]], model(ids[row, mask[row]][None]).logits[0], "a row, with and without padding")


@torch.no_grad()
def each_readout_equals_a_run_of_that_depth(model: Model) -> None:
    ids = _ids(model, 2, 12)
    depths = sorted({1, (model.spec.loops + 1) // 2, model.spec.loops})
    with warnings.catch_warnings(action="ignore", category=LooplmWarning):  # of depths that were not trained
        for depth, readout in zip(depths, model.readouts(ids, depths), strict=True):
            output = model(ids, depth)
            _close(readout.logits(), output.logits, f"the logits at depth {depth}")
            _same(readout.loops.tolist(), output.loops.tolist(), f"the loops run at depth {depth}")


class _Untied(nn.Module):
    """Stands for a block, with a fresh copy at each visit."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.copies: list[nn.Module] = []

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        self.copies.append(copy.deepcopy(self.block))
        return self.copies[-1](x, rows)


def gradients_equal_those_of_untied_copies(model: Model) -> None:
    ids = _ids(model, 2, 12)
    tied: Any = copy.deepcopy(model)
    untied: Any = copy.deepcopy(model)
    for stage in untied.stages:
        stage.blocks = nn.ModuleList(map(_Untied, stage.blocks))
    for each in (tied, untied):
        F.cross_entropy(each(ids).logits.transpose(1, 2), ids.roll(-1, 1)).backward()
    for stage, other in zip(tied.stages, untied.stages, strict=True):
        for block, visits in zip(stage.blocks, other.blocks, strict=True):
            for name, parameter in block.named_parameters():
                _require(parameter.grad is not None, f"{name} gets no gradient")
                _require(bool(parameter.grad.isfinite().all()), f"the gradient of {name} is not finite")
                parts = [each.get_parameter(name).grad for each in visits.copies]
                _close(parameter.grad, sum(part for part in parts if part is not None), f"the gradients of {name}")


def the_loss_does_not_depend_on_the_batch_or_on_recomputing(model: Model, objective: Any = None) -> None:
    """Micro-batches and ranks split a step as memory allows."""
    method = own_method(model.spec) if objective is None else Objective.parse(objective)
    ids = _ids(model, 2, 13)

    def trained(parts: int, recompute: bool) -> dict[str, Tensor]:
        twin = copy.deepcopy(model).train()
        loss = NextToken(method, Unrolling(model.spec.loops, recompute=recompute))
        total = torch.zeros(())
        for first_row, part in enumerate(ids.chunk(parts)):
            total = total + loss(twin, (first_row, Batch(part[:, :-1], part[:, 1:], None, None))).total
        (total / ids.numel()).backward()
        gradients = {name: value.grad for name, value in twin.named_parameters() if value.grad is not None}
        return {"the loss": total.detach()} | gradients

    whole = trained(parts=1, recompute=False)
    _close(trained(parts=2, recompute=False), whole, "the loss and gradients of a batch, whole and in parts")
    _close(trained(parts=1, recompute=True), whole, "the loss and gradients, with and without recomputing")


# The engine


def the_engine_equals_the_forward_pass(model: Model, open_llm: Open = _on_cpu) -> None:
    """The forward pass runs a rule that is defined token by token as per-loop, so the engine does too."""
    prompt = _ids(model, 21).tolist()
    vocab = model.spec.vocab_size
    llm = open_llm(model, speculate=False, kv="per-loop" if model.spec.kv.is_engine_only else None)
    (result,) = llm.generate([prompt], max_tokens=32, logprobs=vocab, **_SAMPLED)
    with torch.no_grad():
        ids = torch.tensor([prompt + result.token_ids[:-1]])
        output = model(ids, seed=_SAMPLED["seed"], prompt_mask=torch.arange(ids.shape[1])[None] < len(prompt))
    generated = slice(len(prompt) - 1, None)
    _same(result.loops, output.loops[0, generated].tolist(), "the loops that each token ran")
    logprobs = torch.tensor([[row[token] for token in range(vocab)] for row in result.logprobs or ()])
    _close(logprobs, output.logits[0, generated].log_softmax(-1), "the log-probabilities")


def no_policy_changes_a_bit(model: Model, open_llm: Open = _on_cpu) -> None:
    """Speculation, chunking and batch mates, with repeats in the prompts so that n-grams guess too."""
    prompts = [((_ids(model, 5, seed=length) % _LEAST_VOCAB).tolist() * 9)[:length] for length in (1, 7, 33)]
    options: dict[str, Any] = _SAMPLED | {"max_tokens": 24, "logprobs": 3}
    plain = open_llm(model, speculate=False)
    alone = [plain.generate([prompt], **options)[0] for prompt in prompts]
    for chunk in (1, 3, 16):
        llm = open_llm(model, prefill_chunk=chunk)
        _require(llm.generate(prompts, **options) == alone, f"a batch, read {chunk} at a time, gives other results")
    greedy: dict[str, Any] = options | {"temperature": 0}
    same = llm.generate(prompts[2:], **greedy) == plain.generate(prompts[2:], **greedy)
    _require(same, "speculation changes a greedy result")


def reusing_a_prefix_changes_no_bit(model: Model, open_llm: Open = _on_cpu) -> None:
    """A later turn, a branch from the middle, and the same prompt again, each while another sequence runs."""
    options: dict[str, Any] = _SAMPLED | {"max_tokens": 9, "logprobs": 3}
    longer: dict[str, Any] = options | {"max_tokens": 70}
    first = _ids(model, 19).tolist()
    cold = open_llm(model, prefix_cache=False, speculate=False)
    warm = open_llm(model)
    running = warm.stream(first, **longer)
    next(running)
    second = first + warm.generate([first], **options)[0].token_ids + [1, 2]
    for prompt in (second, [*second, 3, 3], [*second[:24], 4], first):
        (result,) = warm.generate([prompt], **options)
        _require([result] == cold.generate([prompt], **options), "a cached prefix changes the result")
        is_served = prompt is first if model.spec.prefix_lm else prompt is not first
        _require(result.stats.cached_tokens > 0 or not is_served, "a cached prefix was not used")
    list(running)
    _require([running.result] == cold.generate([first], **longer), "lending a prefix changes the lender's result")


def saving_changes_no_bit(model: Model, open_llm: Open = _on_cpu) -> None:
    ids = _ids(model, 1, 9)
    options: dict[str, Any] = _SAMPLED | {"max_tokens": 4, "logprobs": 3}
    # Windows cannot remove a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, torch.no_grad():
        model.save(name)
        loaded = load(name, device="cpu")
        _same(loaded.spec, model.spec, "the saved and the loaded design")
        _require(torch.equal(loaded(ids).logits, model(ids).logits), "the loaded model gives other logits")
        prompts = ids.tolist()
        same = open_llm(Path(name)).generate(prompts, **options) == open_llm(model).generate(prompts, **options)
        _require(same, "the engine gives other results from the saved model")


MODULE_IDENTITIES: tuple[Callable[..., None], ...] = (
    the_plan_counts_the_parameters_and_the_flops,
    no_logit_depends_on_later_tokens_batch_mates_or_padding,
    each_readout_equals_a_run_of_that_depth,
    gradients_equal_those_of_untied_copies,
    the_loss_does_not_depend_on_the_batch_or_on_recomputing,
)
ENGINE_IDENTITIES: tuple[Callable[..., None], ...] = (
    the_engine_equals_the_forward_pass,
    no_policy_changes_a_bit,
    reusing_a_prefix_changes_no_bit,
    saving_changes_no_bit,
)
IDENTITIES = MODULE_IDENTITIES + ENGINE_IDENTITIES


def _ids(model: Model, *shape: int, seed: int = 0) -> Tensor:
    return torch.randint(model.spec.vocab_size, shape, generator=torch.Generator().manual_seed(seed))


def _require(holds: bool, complaint: str) -> None:
    if not holds:  # not `assert`, which python -O removes
        raise AssertionError(complaint)


def _same(got: object, want: object, what: str) -> None:
    _require(got == want, f"{what} differ: {got} and {want}")


def _close(got: Any, want: Any, what: str) -> None:
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4, msg=lambda detail: f"{what} differ. {detail}")
