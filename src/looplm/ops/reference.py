"""Every operation in plain PyTorch. Training runs on these, and the kernels are tested against them."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from fla.ops.gated_delta_rule import chunk_gated_delta_rule

from looplm.ops.checks.cards import FLA, GROUPED_PRODUCTS, trusted
from looplm.ops.interface import Caps, Function, ScoreBias
lazy from looplm.ops.cuda.compile_cache import guard_compile_cache

_ROW_STEP = 16  # of an expert's rows, in training
_FUNCTIONS = {
    "exp": torch.exp,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
}


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """Rows of `table`. Past its end the last row stands, so per-loop tables serve any depth."""
    return F.embedding(index.clamp(max=len(table) - 1), table)


def column(index: Tensor) -> Tensor:
    """Each row's position or loop, as a float32 activation of width 1."""
    return index.unsqueeze(-1).float()


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.to(weight.dtype), weight)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalise each run of len(gain) channels: the whole row, or each head."""
    runs = x.float().unflatten(-1, (-1, gain.shape[-1]))
    return (F.rms_norm(runs, gain.shape[-1:], eps=eps).to(gain.dtype) * gain.unsqueeze(-2)).flatten(-2)


def swiglu(x: Tensor, caps: Caps | None = None) -> Tensor:
    gate, up = x.chunk(2, -1)
    if caps is None:
        return F.silu(gate) * up
    return soft_cap(gate, caps[0]) * gate.sigmoid() * soft_cap(up, caps[1])


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


def apply(function: Function, x: Tensor) -> Tensor:
    return _FUNCTIONS[function](x)


def minimum(x: Tensor, y: Tensor | float) -> Tensor:
    return torch.minimum(x, y) if isinstance(y, Tensor) else x.clamp(max=y)


def total(x: Tensor, parts: int = 1) -> Tensor:
    """The float32 sum of each of `parts` equal runs of channels."""
    return x.unflatten(-1, (parts, -1)).sum(-1, dtype=torch.float32)


def largest(x: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True)


def repeat(x: Tensor, times: int) -> Tensor:
    return x.repeat_interleave(times, -1)


def concat(*parts: Tensor) -> Tensor:
    return torch.cat(parts, -1)


def waves(index: Tensor, frequencies: Tensor) -> Tensor:
    """The cosines, then the sines, of index * frequencies."""
    angles = index.unsqueeze(-1).float() * frequencies.to(index.device)
    return torch.cat([angles.cos(), angles.sin()], -1)


def rotate(x: Tensor, waves: Tensor, adjacent: bool) -> Tensor:
    """RoPE on each head. It pairs channels 2i and 2i + 1 if `adjacent`, else i and i + head_dim / 2."""
    cos, sin = waves.unsqueeze(-2).chunk(2, -1)
    half = cos.shape[-1]
    axis = -1 if adjacent else -2
    first, second = x.unflatten(-1, (-1, half, 2) if adjacent else (-1, 2, half)).unbind(axis)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-3).to(x.dtype)


def attend(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, visible: Tensor | None = None, causal: bool = True
) -> Tensor:
    """Attention over [batch, position, heads * head_dim]. `visible` is [..., query, key], or None: see `causal`."""
    q, k, v = (x.unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    if not q.is_cpu and (visible is not None or q.dtype == torch.float32):  # a card has no fused kernel for GQA then
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape != q.shape else x for x in (k, v))
    mask = None if visible is None else visible.view(-1, 1, *visible.shape[-2:])  # only 4-D masks are fused
    mixed = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, enable_gqa=q.shape != k.shape
    )
    return mixed.transpose(1, 2).flatten(-2)


def attend_to_all(q: Tensor, k: Tensor, v: Tensor, head_dim: int, visible: Tensor | None = None) -> Tensor:
    """With no mask, which a card's fastest kernel does not take."""
    return attend(q, k, v, head_dim, visible, causal=False)


def biased_attend(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, visible: Tensor | None, bias: ScoreBias, distance: Tensor
) -> Tensor:
    """As `attend`. `distance` is [..., query, key]: how far back each key lies."""
    heads = q.shape[-1] // head_dim
    rank, extent = bias.profiles.shape
    k, v = (x.unflatten(-1, (-1, head_dim)).repeat_interleave(q.shape[-1] // x.shape[-1], -2) for x in (k, v))
    scores = torch.einsum("bqhc,bkhc->bhqk", q.unflatten(-1, (heads, -1)), k).float() * head_dim**-0.5

    states = bias.states.unflatten(-1, (heads, rank)).transpose(1, 2)
    by_distance = F.pad(states.float() @ bias.profiles.float(), (0, 1))
    distance = distance.view(-1, 1, *distance.shape[-2:])
    scores = scores + by_distance.gather(-1, distance.where(distance >= 0, extent).clamp(max=extent).expand_as(scores))

    seen = distance >= 0 if visible is None else visible.view(-1, 1, *visible.shape[-2:])
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), bias.sinks.mT.unsqueeze(-1).float()], -1)
    return torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1)[..., :-1].to(v.dtype), v).flatten(-2)


def route(scores: Tensor, top_k: int, renormalize: bool, ranking: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(weights, experts), best first: by `ranking` if there is one, and else by the scores that weigh them."""
    if ranking is not None:
        chosen = ranking.topk(top_k).indices
        scores = scores.float()
        weights = scores.gather(-1, chosen).softmax(-1) if renormalize else scores.softmax(-1).gather(-1, chosen)
        return weights, chosen
    if renormalize:
        best, chosen = scores.float().topk(top_k)
        return best.softmax(-1), chosen
    return scores.float().softmax(-1).topk(top_k)


def experts(
    x: Tensor,
    scores: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    renormalize: bool,
    ranking: Tensor | None = None,
    caps: Caps | None = None,
) -> Tensor:
    """Each row's `top_k` SwiGLU experts, weighted by softmax(scores). The weights are [expert, out, in]."""
    weights, chosen = route(
        scores.flatten(0, -2), top_k, renormalize, None if ranking is None else ranking.flatten(0, -2)
    )
    picks = chosen.flatten()
    weights = weights.flatten()
    if x.is_cpu and x.requires_grad and down.dtype == torch.bfloat16:
        picks, weights = _in_round_numbers(picks, weights)
    ranked, order = picks.sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    rows = order // top_k % len(chosen)  # a pick that only fills up takes any row
    on_gpu = x.is_cuda or x.is_mps
    products = separate_products if on_gpu and not trusted(GROUPED_PRODUCTS, x.device) else grouped_products
    hidden = swiglu(products(x.flatten(0, -2)[rows], gate_up, ends), caps)
    outputs = products(hidden, down, ends)
    weighted = (outputs * weights[order, None]).to(x.dtype)
    return torch.zeros_like(x).flatten(0, -2).index_add(0, rows, weighted).view_as(x)


def _in_round_numbers(picks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """With more picks, of no weight, so that every expert has a multiple of `_ROW_STEP` rows.

    oneDNN compiles a bfloat16 product for each new shape, which takes longer than running a small expert's.
    """
    fillers = torch.repeat_interleave(-picks.bincount() % _ROW_STEP)
    return torch.cat([picks, fillers]), F.pad(weights, (0, len(fillers)))


def grouped_products(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Expert e takes the rows up to ends[e]."""
    outputs, inputs = weights.shape[1:]
    if inputs % 8 or outputs % 8:  # PyTorch needs widths of whole 16-byte words
        x = F.pad(x, (0, -inputs % 8))
        weights = F.pad(weights, (0, -inputs % 8, 0, -outputs % 8))
    return F.grouped_mm(x.to(weights.dtype), weights.mT, offs=ends)[:, :outputs]


def separate_products(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The same, one expert at a time."""
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([linear(rows, weight) for rows, weight in zip(parts, weights, strict=True)])


def uses_fla(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether DeltaNet runs on flash-linear-attention, which is an extra."""
    available = device.type == "cuda" and dtype == torch.bfloat16 and find_spec("fla") is not None
    return available and trusted(FLA, device)


def delta_rule(qkv: Tensor, taps: Tensor, strength: Tensor, log_decay: Tensor, chunk: int = 64) -> Tensor:
    """Gated DeltaNet from a zero state.

    `qkv` is [batch, position, 3 * heads * head_dim], `taps` is its causal filter [tap, channel], oldest tap first, and
    `strength` and `log_decay` are [batch, position, heads].
    """
    length, heads = strength.shape[1:]
    padded = F.pad(qkv.float(), (0, 0, len(taps) - 1, 0))
    filtered = F.silu(torch.stack([padded[:, i : i + length] * tap for i, tap in enumerate(taps)]).sum(0))
    q, k, v = filtered.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # [batch, head, position, channel]
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if uses_fla(strength.device, strength.dtype):
        outputs = fla_delta_rule(q, k, v, strength, log_decay)
    else:
        outputs = chunked_delta_rule(q, k, v, strength, log_decay, chunk)
    return outputs.flatten(-2).to(qkv.dtype)


def fla_delta_rule(q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
    """As `chunked_delta_rule`."""
    guard_compile_cache()
    q, k, v = (x.transpose(1, 2).to(strength.dtype) for x in (q, k, v))
    return chunk_gated_delta_rule(q, k, v, g=log_decay.float(), beta=strength)[0]


def chunked_delta_rule(q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor, chunk: int = 64) -> Tensor:
    """From [batch, head, position, channel] to [batch, position, head, channel], a chunk of positions at a time."""
    beta, g = (x.float().transpose(1, 2).unsqueeze(-1) for x in (strength, log_decay))
    state = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
    outputs = []
    chunks = [x.split(chunk, 2) for x in (q * q.shape[-1] ** -0.5, k, v, beta, g)]
    for qs, ks, vs, betas, gs in zip(*chunks, strict=True):
        decay = gs.cumsum(2)
        later = torch.ones(qs.shape[2], qs.shape[2], dtype=torch.bool, device=q.device).triu(1)
        between = (decay - decay.mT).masked_fill(later, -torch.inf).exp()
        overlap = (betas * (ks @ ks.mT) * between).tril(-1)
        errors = betas * (vs - decay.exp() * ks @ state)
        updates = torch.linalg.solve_triangular(overlap, errors, upper=False, unitriangular=True)
        outputs.append(decay.exp() * qs @ state + (qs @ ks.mT * between) @ updates)
        state = decay[:, :, -1:].exp() * state + ((decay[:, :, -1:] - decay).exp() * ks).mT @ updates
    return torch.cat(outputs, 2).transpose(1, 2)


def quantize(weight: Tensor, bits: int, group: int) -> Tensor:
    """`weight` as int8 or int4 holds it."""
    levels, scales = levels_and_scales(weight, bits, group)
    return (levels * scales).flatten(-2)[..., : weight.shape[-1]]


def levels_and_scales(weight: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """Each `group` inputs share a bfloat16 scale: [..., groups, group] and [..., groups, 1]."""
    groups = F.pad(weight.float(), (0, -weight.shape[-1] % group)).unflatten(-1, (-1, group))
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    # There is one more negative level than positive ones. A signed scale gives it to the weight of largest size.
    lowest = -(1 << (bits - 1))
    scales = (torch.where(-low > high, low, high) / lowest).bfloat16().float()
    levels = (groups / scales.where(scales != 0, 1)).round().clamp(lowest, -lowest - 1)
    if bits == 4:  # coarse levels gain from a least-squares scale
        scales = (groups * levels).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True).clamp(min=1)
    return levels, scales.bfloat16()


def quantize_inputs(x: Tensor, group: int) -> Tensor:
    """`x` as int8 and int4 weights see it: int8, with a float32 scale for each `group` channels."""
    groups = F.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups * (1 / scales.clamp(min=1e-30))).round() * scales).flatten(-2)[..., : x.shape[-1]]


def gumbel(key: int, count: int) -> Tensor:
    """Standard Gumbel noise for tokens 0 to `count` - 1, a pure function of a 64-bit key."""
    bits = torch.arange(count)
    for word in (key, key >> 32):
        bits = bits ^ (word & 0xFFFFFFFF)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's finaliser
            bits = ((bits ^ (bits >> shift)) * factor) & 0xFFFFFFFF
    return -(-torch.log1p(-((bits >> 1).double() + 0.5) / 2**31)).log().float()


def sampling_scores(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, key: int) -> Tensor:
    """Scores over one row of logits whose argmax is a sample. A `top_k` of 0 keeps every token."""
    if temperature == 0:
        return logits - logits.max()
    scaled = (logits - logits.max()) / temperature
    weights = scaled.exp()
    if 0 < top_k < len(weights):
        weights = weights.where(weights >= weights.topk(top_k).values[-1], 0)
    ranked = weights.sort(descending=True).values.double()
    floor = ranked[ranked.cumsum(0) - ranked < top_p * ranked.sum()][-1] if top_p < 1 else 0
    kept = (weights > 0) & (weights >= floor) & (weights >= min_p)
    return (scaled + gumbel(key, len(logits))).where(kept, -torch.inf)
