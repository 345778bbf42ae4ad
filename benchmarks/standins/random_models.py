"""Large models with random weights, made in a second, and long contexts that cost no prefill."""

from pathlib import Path
from unittest.mock import patch

import torch

from looplm import LLM, Model, ModelSpec
from looplm.llm.results import Stream
from looplm.model.layers import Assembly
from looplm.spec import preset


def parameters(spec: ModelSpec) -> int:
    return sum(parameter.numel() for parameter in Model(spec).parameters())


def near_a_billion(name: str) -> ModelSpec:
    """Even sizes have heads of 128 channels."""
    return min((preset(name, size) for size in range(16, 34, 2)), key=lambda spec: abs(parameters(spec) - 1e9))


def random_model(spec: ModelSpec) -> Model:
    return with_random_weights(Model(spec))


def save_random_model(spec: ModelSpec, folder: Path) -> None:
    model = random_model(spec)
    for parameter in model.parameters():  # a file cannot hold views of one another
        parameter.data = parameter.data.clone()
    model.save(folder)


def with_random_weights[T: Assembly](model: T) -> T:
    """Its matrices are views of one run of noise. The engine packs each into memory of its own."""
    torch.manual_seed(0)
    noise = 0.015 * torch.randn(1_000_003)
    noise = noise.bfloat16().repeat(2 + max(parameter.numel() for parameter in model.parameters()) // len(noise))
    owners = {name: (part, attribute) for name, part, attribute in model.places()}

    def value(name: str) -> torch.Tensor:
        shape = model.get_parameter(name).shape
        part, attribute = owners[name]
        if shape.numel() < 10_000:
            small = torch.empty(shape)
            part.initializers[attribute](small)
            return small.bfloat16()
        start = int(torch.randint(1_000_000, ()))
        return noise[start : start + shape.numel()].view(shape)

    model.assign(value)
    return model.eval()


def decoding_after(llm: LLM, context: int, new_tokens: int, **options) -> Stream:
    """A stream past its first token. The prompt takes its slots with the kernels off, and they are then filled."""
    prompt = torch.randint(llm.spec.vocab_size, (context,)).tolist()
    stream = llm.stream(prompt, max_tokens=new_tokens + 1, temperature=1, seed=0, ignore_eos=True, **options)
    with patch("looplm.ops.cpu.pool.Pool.run"):
        next(stream)
    for stage in llm.engine.cache.stages:
        for pages in stage:
            for slab in pages.slabs.values():
                slab.memory[:] = 0x3C  # about 0.01, in bfloat16 and in float32
    return stream
