"""Training as users do it today: transformers' Llama layers in a Python loop, with AdamW. It compiles whole."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from looplm.spec import ModelSpec


class LoopedLlama(nn.Module):
    """The final norm after every loop, and Ouro's gate and stage I loss."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        (mixer,) = spec.mixers
        config = LlamaConfig(
            vocab_size=spec.vocab_size,
            hidden_size=spec.width,
            intermediate_size=spec.mlp.width,
            num_hidden_layers=spec.blocks,
            num_attention_heads=mixer.heads,
            head_dim=mixer.head_dim,
            attn_implementation="sdpa",
        )
        self.llama = LlamaForCausalLM(config)
        self.gate = nn.Linear(spec.width, 1)
        self.loops = spec.loops

    def forward(self, ids: Tensor, targets: Tensor, beta: float = 0.1) -> tuple[Tensor, Tensor]:
        """The objective, and the last loop's cross-entropy."""
        body = self.llama.model
        x = body.embed_tokens(ids)
        rotation = body.rotary_emb(x, torch.arange(ids.shape[1])[None])
        left = 1.0
        total = 0.0
        for loop in range(self.loops):
            for layer in body.layers:
                x = layer(x, position_embeddings=rotation)
            x = body.norm(x)
            losses = F.cross_entropy(self.llama.lm_head(x).flatten(0, 1), targets.flatten(), reduction="none")
            share = left * self.gate(x).flatten().float().sigmoid() if loop < self.loops - 1 else left
            left = left - share
            total = total + share * (losses + beta * share.clamp(min=1e-12).log())
        return total.mean(), losses.mean()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    matrices = [each for each in model.parameters() if each.ndim > 1]
    rest = [each for each in model.parameters() if each.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
