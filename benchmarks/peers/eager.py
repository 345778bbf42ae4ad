"""The eager PyTorch baseline. It shares no code with looplm, so it also serves as a check on it."""

import json
import math
from pathlib import Path
from time import perf_counter

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.peers.timing import Timing

MODEL_TYPES = ("ouro", "nanbeige", "llama", "qwen3")

# (layer, loop) -> keys and values, each (1, kv heads, tokens, head_dim)
type Cache = dict[tuple[int, int], tuple[Tensor, Tensor]]


def loop_count(config: dict) -> int:
    if config.get("loop_loss_weights"):  # overrides Nanbeige's num_loops
        return len(config["loop_loss_weights"]) + 1
    return config.get("total_ut_steps") or config.get("num_loops") or 1


def head_size(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rope_frequencies(config: dict) -> Tensor:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = float(rope.get("rope_theta", config.get("rope_theta", 10_000)))
    size = head_size(config)
    frequencies = 1 / theta ** (torch.arange(0, size, 2) / size)
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / math.tau
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return torch.lerp(frequencies / rope["factor"], frequencies, kept)
    if scaling != "default":
        raise ValueError(f"the eager baseline has no RoPE scaling of type {scaling!r}")
    return frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Eager:
    """`cast_on_use` converts each weight only while it is needed: slow, but a large model then fits in float32."""

    def __init__(self, folder: Path, dtype: torch.dtype, *, cast_on_use: bool = False) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        model_type = self.config.get("model_type")
        if model_type not in MODEL_TYPES:
            raise ValueError(f"the eager baseline runs {', '.join(MODEL_TYPES)}, not {model_type!r}")
        self.dtype = dtype
        self.frequencies = rope_frequencies(self.config)
        self.weights = {
            name.removeprefix("model."): tensor if cast_on_use else tensor.to(dtype)
            for shard in folder.glob("model*.safetensors")
            for name, tensor in load_file(shard).items()
        }
        self.weights.setdefault("lm_head.weight", self.weights["embed_tokens.weight"])

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Tensor:
        """Float32 logits at every position: (tokens, vocabulary)."""
        return self._linear(self._hidden(ids, 0, {}), "lm_head").float()

    @torch.inference_mode()
    def next_logits(self, ids: list[int], start: int, cache: Cache) -> Tensor:
        """Logits after `ids`, which are either a whole prompt or the one token at position `start`."""
        return self._linear(self._hidden(ids, start, cache)[-1:], "lm_head")[0]

    def run(self, prompt_ids: list[int], new_tokens: int) -> Timing:
        cache: Cache = {}
        began = perf_counter()
        logits = self.next_logits(prompt_ids, 0, cache)
        prefilled = perf_counter()
        for step in range(new_tokens - 1):
            logits = self.next_logits([int(logits.argmax())], len(prompt_ids) + step, cache)
        return Timing(prefilled - began, perf_counter() - prefilled)

    def _hidden(self, ids: list[int], start: int, cache: Cache) -> Tensor:
        angles = torch.outer(torch.arange(start, start + len(ids)), self.frequencies)
        rope = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        hidden = self.weights["embed_tokens.weight"][ids].to(self.dtype)
        loops = loop_count(self.config)
        for loop in range(loops):
            for layer in range(self.config["num_hidden_layers"]):
                block = f"layers.{layer}"
                branch = self._attention(self._norm(hidden, f"{block}.input_layernorm"), layer, loop, rope, cache)
                hidden = hidden + self._norm_if_present(branch, f"{block}.input_layernorm_2")
                branch = self._mlp(self._norm(hidden, f"{block}.post_attention_layernorm"), f"{block}.mlp")
                hidden = hidden + self._norm_if_present(branch, f"{block}.post_attention_layernorm_2")
            if loop == loops - 1 or not self.config.get("skip_loop_final_norm"):
                hidden = self._norm(hidden, "norm")
        return hidden

    def _attention(self, x: Tensor, layer: int, loop: int, rope: tuple[Tensor, Tensor], cache: Cache) -> Tensor:
        name = f"layers.{layer}.self_attn"
        tokens = len(x)
        q, k, v = (
            self._linear(x, f"{name}.{part}_proj").view(1, tokens, -1, head_size(self.config)).transpose(1, 2)
            for part in "qkv"
        )
        q = rotate(self._norm_if_present(q, f"{name}.q_norm"), *rope)
        k = rotate(self._norm_if_present(k, f"{name}.k_norm"), *rope)
        if past := cache.get((layer, loop)):
            k = torch.cat([past[0], k], dim=2)
            v = torch.cat([past[1], v], dim=2)
        cache[layer, loop] = k, v
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=tokens > 1, enable_gqa=True)
        return self._linear(mixed.transpose(1, 2).reshape(tokens, -1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        gated = F.silu(self._linear(x, f"{name}.gate_proj")) * self._linear(x, f"{name}.up_proj")
        return self._linear(gated, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        bias = self.weights.get(f"{name}.bias")
        return F.linear(x, self.weights[f"{name}.weight"].to(self.dtype), None if bias is None else bias.to(self.dtype))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        unit = F.rms_norm(x.float(), x.shape[-1:], eps=self.config["rms_norm_eps"])
        return unit.to(self.dtype) * self.weights[f"{name}.weight"].to(self.dtype)

    def _norm_if_present(self, x: Tensor, name: str) -> Tensor:
        """Only Ouro norms its branches' outputs, and only Qwen3 its queries and keys."""
        return self._norm(x, name) if f"{name}.weight" in self.weights else x
