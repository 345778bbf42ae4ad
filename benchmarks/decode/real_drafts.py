"""How well drafts do on real weights: SmolLM2's half depth against its last, and its text when it edits a prompt."""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor

import looplm
from benchmarks.prompts import EDITS, FITTING
from benchmarks.standins.drafters import SMOLLM
from benchmarks.turns import table
from looplm.engine.speculation import ridge
from looplm.inspect import hook
from looplm.ops.backend import CANDIDATES
from looplm.tune.drafter import SHORTLIST_WORDS, TOP
from looplm.util.files import cache_root

TEMPERATURE = 0.7
HELD_OUT_PROMPTS = 6


def real_drafts(work: Path) -> dict:
    """Made on first use. A draft is (the right token's rank, the best scores), for each token of unseen answers."""
    path = work / "real-drafts.json"
    if not path.exists():
        llm = looplm.LLM(SMOLLM, device="cpu")
        edits = {}
        for name, request in EDITS.items():
            prompt = llm.tokenizer.encode_chat([{"role": "user", "content": request}])
            edits[name] = prompt, llm.generate([prompt], max_tokens=128, temperature=0)[0].token_ids
        work.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"edits": edits, "drafts": _drafts(llm)}))
    return json.loads(path.read_text())


@torch.no_grad()
def _drafts(llm: looplm.LLM) -> dict[str, list[tuple[int, list[float]]]]:
    model = looplm.load(SMOLLM, torch.bfloat16, device="cpu")
    prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in FITTING]
    sampled = {"max_tokens": 224, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1}
    answers = llm.complete([llm.prepare(prompt, seed=seed, **sampled) for seed, prompt in enumerate(prompts)])
    pairs = [_states(model, prompt, answer.token_ids) for prompt, answer in zip(prompts, answers, strict=True)]
    early, last = torch.cat(pairs[:-HELD_OUT_PROMPTS], 1)
    unseen, right = torch.cat(pairs[-HELD_OUT_PROMPTS:], 1)

    def logits(x: Tensor) -> Tensor:
        return (x.bfloat16() @ model.head.weight.T).float()

    uniform = torch.rand(len(right), model.spec.vocab_size, generator=torch.Generator().manual_seed(0))
    noise = -(-uniform.log()).log()
    tokens = (logits(right) / TEMPERATURE + noise).argmax(1)

    def drafts(x: Tensor, words: Tensor | None = None) -> list[tuple[int, list[float]]]:
        scores = logits(x) / TEMPERATURE + noise
        if words is not None:
            scores = torch.full_like(scores, -1e30).index_copy(1, words, scores[:, words])
        return list(zip(ridge.ranks(scores, tokens).tolist(), scores.topk(CANDIDATES).values.tolist(), strict=True))

    found = {"no map": drafts(unseen)}
    for count in (128, 1024, 4096):
        found[f"map from {count:,} tokens"] = drafts(ridge.fit(early[:count], last[:count])(unseen))
    mapped = ridge.fit(early, last)(unseen)
    found[f"map from {len(early):,} tokens"] = drafts(mapped)
    mass = sum(logits(part).softmax(1).sum(0) for part in last[::8].split(256))
    for words in (1024, 4096, SHORTLIST_WORDS):
        found[f"that, shortlist of {words:,}"] = drafts(mapped, mass.topk(words).indices)
    return found


def _states(model: looplm.Model, prompt: list[int], answer: list[int]) -> Tensor:
    """What the head would be given at half depth and at full depth: [2, token of the answer, width]."""
    seen = []
    blocks = model.spec.shape.core
    with hook(model, (0, blocks // 2 - 1, 0), seen.append), hook(model, (0, blocks - 1, 0), seen.append):
        model(torch.tensor([prompt + answer]))
    states = torch.cat(seen)[:, len(prompt) - 1 : -1].float()
    return torch.nn.functional.rms_norm(states, states.shape[-1:], model.norm.weight.float(), model.spec.norm_eps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks")
    rows = []
    for name, drafts in real_drafts(parser.parse_args().work)["drafts"].items():
        rows.append([name, *(f"{sum(rank < top for rank, _ in drafts) / len(drafts):.2f}" for top in TOP)])
    print(table(["Draft", *(f"Top {top}" for top in TOP)], rows), f"\nOn {len(drafts)} unseen tokens.")
