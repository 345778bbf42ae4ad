"""An oracle for every cache rule: one token at a time, with its history in plain lists and no address map."""

import math
from collections import defaultdict

import torch

from looplm.model.noise import position_key, state_noise
from looplm.model.rows import Rows
from looplm.ops import reference


class ListMemory:
    def __init__(self, stage, prompt_length):
        self.stage, self.prompt_length = stage, prompt_length
        self.entries = defaultdict(dict)  # (visit, position) -> loop -> what that visit gave
        self.calls = defaultdict(list)  # (visit, loop, position) -> the input of each of its filters
        self.outputs = {}  # (position, loop) -> hidden
        self.position = self.loop = 0

    def _entry(self, visit, position, local):
        kv, loop, loops = self.stage.kv, self.loop, self.entries[visit, position]
        if local or kv.kind == "active":
            return loops.get(loop)
        if kv.kind in ("shared", "shared-window"):
            return loops[0]
        if kv.kind == "last-loop" and position >= self.prompt_length:
            return loops[max(loops)]
        if kv.kind == "shared-last" and self.position >= self.prompt_length:
            return loops[max(loops)]
        if kv.kind == "shared-last-window" and self.position >= max(self.prompt_length, position + kv.window):
            is_first = kv.except_first_visit and (visit, loop) == (0, 0)
            is_sliding = kv.except_windows and self.stage.visits[visit].mixer.cache().window
            if not is_first and not is_sliding:
                return loops[max(loops)]
        if kv.kind == "modulo":
            return loops[max([each for each in loops if (each - loop) % kv.slots == 0] or loops)]
        return loops[min(loop, max(loops))]

    def attend(self, visit, q, k, v, local=False, bias=None):
        mixer = self.stage.visits[visit].mixer.cache()
        self.entries[visit, self.position][self.loop] = k, v
        window = min(mixer.window or math.inf, self.stage.kv.window if local else math.inf)
        seen = [self._entry(visit, p, local) for p in range(self.position + 1) if self.position - p < window]
        keys, values = (torch.cat(each, 1) for each in zip(*filter(None, seen), strict=True))
        operands = q, keys, values, mixer.head_dim, torch.ones(1, keys.shape[1], dtype=torch.bool)
        if bias:
            distances = [back for back, entry in enumerate(seen[::-1]) if entry][::-1]
            return reference.biased_attend(*operands, bias, torch.tensor([distances]))
        return reference.attend(*operands)

    def history(self, visit, x, count):
        call = len(self.calls[visit, self.loop, self.position])
        self.calls[visit, self.loop, self.position].append(x)
        seen = [calls[call] for p in range(self.position) if (calls := self.calls[visit, self.loop, p])]
        return torch.cat(([x * 0] * count + seen)[-count:], -1)

    def recur(self, visit, qkv, taps, strength, log_decay):
        self.entries[visit, self.position][self.loop] = qkv, strength, log_decay
        seen = filter(None, (self.entries[visit, p].get(self.loop) for p in range(self.position + 1)))
        qkv, strength, log_decay = (torch.cat(each, 1) for each in zip(*seen, strict=True))
        return reference.delta_rule(qkv, taps, strength, log_decay)[:, -1:]

    def previous(self, hidden):
        return self.outputs.get((self.position - 1, self.loop - 1), torch.zeros_like(hidden))


@torch.no_grad()
def stepwise(model, ids, prompt_length, seed=0):
    """(logits [position, vocab], loops run for each position)"""
    spec, all_logits, depths = model.spec, [], []
    memories = [ListMemory(stage.spec, prompt_length) for stage in model.stages]
    cutoff, coda = spec.cutoff(None), len(memories) - 1 if spec.shape.coda else None

    def rows(index, loop=0):
        memories[index].position, memories[index].loop = position, loop
        return Rows(reference, memories[index], torch.tensor([position]), torch.tensor(loop), spec.loops, cutoff)

    def read(x, loop=0):
        if coda is not None:
            stage = model.stages[coda]
            x = stage.finish(stage(stage.begin(x, x, rows(coda)), rows(coda, loop)), rows(coda))
        return model.logits(x, rows(0))[0, 0]

    for position, token in enumerate(ids):
        x, logits, memo = model.embed(torch.tensor([[token]]), rows(0)), None, None
        noise = (spec.state_std or 0) * torch.from_numpy(state_noise(position_key(seed, 0, position), spec.width))
        for index, stage in list(enumerate(model.stages))[:coda]:
            state = stage.begin(x, noise.view(1, 1, -1), rows(index))
            for loop in range(spec.loops if stage.spec.looped else 1):
                state = stage(state, rows(index, loop))
                memories[index].outputs[position, loop], stop = state["hidden"], state.get("stop", False)
                if stage.spec.looped and model.logit_rule:
                    logits = read(stage.finish(state, rows(index)), loop)
                    stop, memo = model.logit_rule(logits, memo, cutoff)
                if stop:
                    break
            x = stage.finish(state, rows(index))
        all_logits.append(read(x) if logits is None else logits)
        depths.append(loop + 1)
    return torch.stack(all_logits), depths
