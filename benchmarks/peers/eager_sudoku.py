"""The design of `demo-sudoku` as one would write it in eager PyTorch, with its training step and its halting."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from looplm import Model


class EagerSudoku(nn.Module):
    def __init__(self, model: Model) -> None:
        """It borrows the parameters of `model`, and none of its code."""
        super().__init__()
        self.model = model
        self.stage = model.stages[0]
        self.heads = model.spec.mixers[0].heads
        cells = torch.arange(81)
        self.column = cells % 9
        self.row = cells // 9
        self.box = self.row // 3 * 3 + self.column // 3

    def norm(self, x: Tensor, norm: nn.Module) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)

    def embed(self, ids: Tensor) -> Tensor:
        of_columns, of_rows, of_boxes = self.model.positions.chunk(3)
        places = of_columns[self.column] + of_rows[self.row] + of_boxes[self.box]
        return F.embedding(ids, self.model.embedding) + places

    def loop(self, h: Tensor, x: Tensor) -> Tensor:
        h = h + x
        for block in self.stage.blocks:
            qkv = F.linear(self.norm(h, block.norms_before[0]), block.mixer.qkv.weight)
            q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            h = h + F.linear(mixed, block.mixer.out.weight)
            gate, value = F.linear(self.norm(h, block.norms_before[1]), block.mlp.up.weight).chunk(2, -1)
            h = h + F.linear(F.silu(gate) * value, block.mlp.down.weight)
        return F.rms_norm(h, h.shape[-1:], eps=self.model.spec.norm_eps)

    def logits(self, h: Tensor) -> Tensor:
        return F.linear(self.norm(h, self.model.norm), self.model.head.weight).float()

    def sureness(self, h: Tensor) -> Tensor:
        scores = (h * self.stage.halting.weight).sum(-1) + self.stage.halting.bias
        return -(-scores).logsumexp(-1)

    def loss(self, ids: Tensor, targets: Tensor, loops: int, halting_weight: float) -> Tensor:
        x = self.embed(ids)
        h = torch.zeros_like(x)
        total = 0.0
        for _ in range(loops):
            h = self.loop(h, x)
            logits = self.logits(h)
            solved = (logits.argmax(-1) == targets).all(-1).float()
            total = total + F.cross_entropy(logits.flatten(0, 1), targets.flatten())
            total = total + halting_weight * F.binary_cross_entropy_with_logits(self.sureness(h), solved)
        return total / loops

    @torch.inference_mode()
    def solve(self, ids: Tensor, loops: int, threshold: float) -> Tensor:
        """A grid that has halted leaves the batch. At a threshold of 1 none does."""
        answers = torch.zeros_like(ids)
        running = torch.arange(len(ids))
        x = self.embed(ids)
        h = torch.zeros_like(x)
        for loop in range(1, loops + 1):
            h = self.loop(h, x)
            leaves = (self.sureness(h).sigmoid() > threshold) | (loop == loops)
            if leaves.any():
                answers[running[leaves]] = self.logits(h[leaves]).argmax(-1)
                running, h, x = (each[~leaves] for each in (running, h, x))
            if not len(running):
                break
        return answers
