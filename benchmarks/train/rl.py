"""Rollouts and whole GSPO steps, beside transformers' `generate` and a plain PyTorch update on the unrolled shape."""

import argparse
import json
import tempfile
import time
import zlib
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
lazy from transformers import LlamaConfig, LlamaForCausalLM

import looplm
from benchmarks.prompts import EDITS
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm.rl import reinforce
from looplm.text import Tokenizer

GROUP = 8
UPDATES = 2
MICRO_TOKENS = 2048


class Work(NamedTuple):
    design: dict
    prompts: int  # in a step
    prompt_tokens: int
    new_tokens: int


def looped(size: int, blocks: int, loops: int, vocab: int) -> dict:
    return {"size": size, "shape": {"core": blocks}, "loops": loops, "vocab_size": vocab}


WORKS = {
    "tiny": Work(looped(2, 2, 2, 4096), 32, 16, 16),
    "small": Work(looped(4, 2, 4, 4096), 8, 96, 128),
    "long": Work(looped(4, 2, 4, 4096), 2, 96, 512),
    "large": Work(looped(8, 4, 4, 16384), 4, 96, 64),
}


def prepare(work: Work, folder: Path) -> None:
    """A random model with the demo's tokenizer, and prompts of equal length, so that the peer pads nothing."""
    model = looplm.build("vanilla", **work.design)
    model.companions = looplm.load("demo").companions
    model.save(folder / "model")
    tokenizer = Tokenizer.from_files(model.companions)
    text = tokenizer.encode(" ".join(EDITS[name].partition("\n\n")[2] for name in ("spelling", "names")) * 2)
    prompts = [tokenizer.decode(text[start : start + work.prompt_tokens]) for start in range(1, 200)]
    kept = [each for each in prompts if len(tokenizer.encode(each)) == work.prompt_tokens]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in kept))
    (folder / "ids.json").write_text(json.dumps([tokenizer.encode(each) for each in kept]))


def reward(_: dict, response: str) -> float:
    """It differs within every group, so both sides train on all that they sample."""
    return zlib.crc32(response.encode()) / 2**32


def ours(work: Work, folder: Path, steps: int, dtype: str, cpu_time: bool) -> list[tuple[float, float]]:
    if cpu_time:
        time.perf_counter = time.process_time
    settings = {"batch": work.prompts, "group": GROUP, "updates": UPDATES, "max_tokens": work.new_tokens}
    settings |= {"task": folder / "prompts.jsonl", "reward": reward, "chat": False, "optimizer": "adamw"}
    with tempfile.TemporaryDirectory() as out:
        reinforce(folder / "model", out, steps=steps, dtype=dtype, device="cpu", quiet=True, **settings)
        log = [json.loads(line) for line in Path(out, "log.jsonl").read_text().splitlines()]
    # Our responses may end early and the peer's may not, so our times are stretched to the peer's tokens.
    stretch = [work.prompts * GROUP * work.new_tokens / each["tokens"] for each in log]
    return [(each["sampling_seconds"] * by, each["seconds"] * by) for each, by in zip(log, stretch, strict=True)]


def unrolled(spec: looplm.ModelSpec, dtype: torch.dtype) -> torch.nn.Module:
    """A layer for each visit. The visits of a block share its weights, so the peer stores and updates no more."""
    (mixer,) = spec.mixers
    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.width,
        intermediate_size=spec.mlp.width,
        num_hidden_layers=spec.blocks * spec.loops,
        num_attention_heads=mixer.heads,
        head_dim=mixer.head_dim,
        eos_token_id=None,
    )
    llama = LlamaForCausalLM(config).to(dtype)
    for index, layer in enumerate(llama.model.layers):
        for own, first in zip(layer.modules(), llama.model.layers[index % spec.blocks].modules(), strict=True):
            if hasattr(own, "weight"):
                own.weight = first.weight
    return llama


def peer(work: Work, folder: Path, steps: int, dtype: str, cpu_time: bool) -> list[tuple[float, float]]:
    clock = time.process_time if cpu_time else time.perf_counter
    precision = getattr(torch, dtype)
    spec = looplm.load(folder / "model").spec
    prompts = torch.tensor(json.loads((folder / "ids.json").read_text()))
    policy = unrolled(spec, torch.float32)
    sampler = unrolled(spec, precision).eval()
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-5, fused=True)
    new = work.new_tokens

    def log_probabilities(ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
            logits = policy(ids[:, :-1], use_cache=False, logits_to_keep=new).logits
        targets = ids[:, -new:].flatten()
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        return -losses.view(-1, new).mean(1)

    times = []
    for _ in range(steps):
        began = clock()
        asked = prompts[torch.randperm(len(prompts))[: work.prompts]]
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": new, "num_return_sequences": GROUP}
        ids = sampler.generate(asked, attention_mask=torch.ones_like(asked), pad_token_id=0, **options)
        sampled = clock()
        rewards = torch.rand(work.prompts, GROUP)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
        parts = [rows.split(max(1, MICRO_TOKENS // ids.shape[1])) for rows in torch.arange(len(ids)).chunk(UPDATES)]
        with torch.no_grad():  # as in looplm, the first update needs no old policy
            olds = [[None] * len(parts[0])]
            olds += [[log_probabilities(ids[rows]) for rows in part] for part in parts[1:]]
        for part, old in zip(parts, olds, strict=True):
            for rows, before in zip(part, old, strict=True):
                now = log_probabilities(ids[rows])
                ratio = (now - (now.detach() if before is None else before)).exp()
                gains = torch.minimum(ratio * advantages[rows], ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages[rows])
                (-gains.sum() * UPDATES / len(ids)).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(list(sampler.parameters()), list(policy.parameters()))
        times.append((sampled - began, clock() - began))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side")
    parser.add_argument("--steps", type=int, default=1, help="timed in a turn, after one that is not")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    rows = []
    for name in args.works:
        work = WORKS[name]
        turns = {ours: [], peer: []}
        with tempfile.TemporaryDirectory() as folder:
            prepare(work, Path(folder))
            for side in [ours, peer] * args.rounds:
                turns[side] += in_own_process(side, work, Path(folder), 1 + args.steps, args.dtype, args.cpu_time)[1:]
        row = [name, f"{work.prompts} x {GROUP}, {work.prompt_tokens} + {work.new_tokens}"]
        for part in range(2):
            own = [times[part] for times in turns[ours]]
            theirs = [times[part] for times in turns[peer]]
            ratios = (slow / fast for fast, slow in zip(own, theirs, strict=True))
            row += [f"{median(own):.2f} / {median(theirs):.2f}", with_spread(ratios)]
        rows.append(row)
    print(f"{processor()}, {torch.get_num_threads()} threads, {args.dtype}. Seconds are looplm's / the peer's.\n")
    print(table(["Work", "Responses, tokens", "Rollout seconds", "Speed-up", "Step seconds", "Speed-up"], rows))
