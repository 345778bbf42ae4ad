"""Grow the small trained Huginn to Huginn-0125's shape, in memory, keeping its logits. The method is `grow`'s."""

import math
from unittest.mock import patch

import torch
from torch import Tensor

import looplm
from benchmarks.prompts import PROMPTS
from benchmarks.standins.grow import FIXTURES, LOGIT_TOLERANCE, SAME_ARGMAX_SHARE, SPARE_LOGIT_GAP
from looplm import LLM, Model
from looplm.model.noise import position_key, state_noise

SMALL = FIXTURES / "trained-huginn"
LOOPS = 32
RELEASED = {"width": 5280, "heads": 55, "inner": 17_920, "vocab_size": 65_536}


@torch.no_grad()
def grown_huginn(width: int, heads: int, inner: int, vocab_size: int, own_tokens: int = 4000) -> Model:
    """The blocks are as many as the small model's, since a spare one would still norm the residual stream."""
    small = looplm.load(SMALL, device="cpu")
    spec = small.spec
    generator = torch.Generator().manual_seed(0)
    large = Model(
        spec.replace(
            width=width,
            vocab_size=vocab_size,
            loops=LOOPS,
            norm_eps=spec.norm_eps * spec.width / width,
            mixers=[spec.mixers[0].model_dump() | {"heads": heads, "kv_heads": heads}],
            mlp={"kind": "swiglu", "width": inner},
        ),
        small.companions,
    )
    noise = torch.randn(1_000_003, generator=generator)
    never_row = _never_row(small, own_tokens)

    def padded(name: str) -> Tensor:
        tensor = small.get_parameter(name)
        shape = large.get_parameter(name).shape
        module = name.split(".")[-2] if "." in name else name
        result = torch.zeros(shape, dtype=torch.bfloat16)
        if "norm" in name:
            tensor = tensor * math.sqrt(spec.width / width)
        if module in ("qkv", "up", "head"):
            tile = (tensor.std() * noise).bfloat16()
            for part in result.view(-1).split(len(tile)):
                part.copy_(tile[: len(part)])
        if module == "head":
            result[len(tensor) :, : spec.width] = never_row
        parts, axis = {"qkv": (3, 0), "up": (2, 0), "mixer": (2, 0), "adapter": (2, 1)}.get(module, (1, 0))
        for source, target in zip(tensor.chunk(parts, axis), result.chunk(parts, axis), strict=True):
            target[tuple(map(slice, source.shape))] = source
        return result

    large.assign(padded)
    return large.eval()


def _never_row(small: Model, own_tokens: int) -> Tensor:
    """A row of the head whose logit is far below the others' on the small model's own text and on random words."""
    (text,) = LLM(SMALL, device="cpu").generate(PROMPTS["prose"], max_tokens=own_tokens, seed=0, ignore_eos=True)
    every_word = torch.randperm(small.spec.vocab_size, generator=torch.Generator().manual_seed(0))
    ids = torch.cat([torch.tensor(text.token_ids), every_word]).view(-1, 32)
    seen = []
    with small.head.register_forward_hook(lambda _head, inputs, _logits: seen.append(inputs[0].flatten(0, 1))):
        for loops in (1, 3):
            small(ids, loops)
    x = torch.cat(seen)
    row = torch.zeros(x.shape[1])
    close = torch.ones(len(x), dtype=torch.bool)
    for _ in range(30):  # least squares on the states that are not yet far enough
        row = torch.linalg.solve(x[close].T @ x[close] + 1e-2 * torch.eye(x.shape[1]), -x[close].sum(0)).lerp(row, 0.5)
        close = x @ row > -1
    return 100 * row


def check(large: LLM, tolerance: float = LOGIT_TOLERANCE) -> None:
    """Assert that the engine, on the grown model, predicts as the small model's plain forward pass does."""
    small = looplm.load(SMALL, device="cpu")
    ids = large.tokenizer.encode(PROMPTS["prose"])[:34]
    spec = small.spec
    words = small.spec.vocab_size
    states = [state_noise(position_key(0, 0, at), large.spec.width)[: spec.width] for at in range(len(ids))]
    start = spec.state_std * torch.stack(list(map(torch.from_numpy, states)))
    with torch.no_grad():
        wanted = small(torch.tensor([ids]), LOOPS, initial_state=start[None]).logits[0, :-1].log_softmax(1)
    head = large.engine.predictor.head
    logits_of = head.logits
    seen = []

    def recording(nodes, x):
        logits = logits_of(nodes, x)
        seen.append(torch.tensor(logits))
        return logits

    with patch.object(head, "logits", recording):
        large.generate([ids], max_tokens=0, prompt_logprobs=0, seed=0)
    real, spare = torch.cat(seen).tensor_split([words], 1)
    error = (wanted.exp() * (wanted - real.log_softmax(1)).abs()).sum(1).max()
    agreement = (real.topk(2).indices == wanted.argmax(1, keepdim=True)).any(1).float().mean()
    gap = (real.amax(1) - spare.amax(1)).min()
    assert error < tolerance and agreement >= SAME_ARGMAX_SHARE and gap > SPARE_LOGIT_GAP, (error, agreement, gap)
