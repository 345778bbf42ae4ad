"""Gated DeltaNet, one position at a time.

For each row, q, k and v pass a short causal filter and SiLU, and q and k are scaled to unit length. The head's matrix S
then decays, and is corrected towards mapping k to v: S += k (strength * (v - k S)). The output is q S / sqrt(head_dim).
"""

from collections.abc import Callable

import numpy as np

from looplm.ops.cpu.kernel import Floats, Longs
from looplm.ops.cpu.scalar import ahead, exp, f32, on_stack, pointer, sigmoid


def delta_rule(head_dim: int, taps: int) -> Callable[..., None]:
    """One head, for every row in order: a row may start from the state that an earlier one wrote.

    `links` holds each row's (source, target) state address. They may be equal, and a source of 0 is the empty state.
    """
    channels = 3 * head_dim
    state_floats = head_dim * (head_dim + 3 * (taps - 1))

    def kernel(
        head: int,
        rows: Longs,
        links: Longs,
        offset: int,
        heads: int,
        filters: Floats,
        qkv: int,
        qkv_stride: int,
        gates: int,
        gates_stride: int,
        out: int,
        out_stride: int,
    ) -> None:
        q = on_stack(channels, np.float32)
        update = on_stack(head_dim, np.float32)
        output = on_stack(head_dim, np.float32)
        k = ahead(q, head_dim)
        v = ahead(q, 2 * head_dim)
        for row in range(rows[0]):
            source = links[2 * row]
            target = links[2 * row + 1]
            state = pointer(target + offset + 4 * head * state_floats, np.float32)
            if source != target:
                earlier = pointer(source + offset + 4 * head * state_floats, np.float32)
                for i in range(state_floats):
                    state[i] = earlier[i] if source else f32(0)

            for part in range(3):  # filter q, k and v, which lie side by side
                column = (part * heads + head) * head_dim
                x = pointer(qkv + row * qkv_stride + 4 * column, np.float32)
                history = head_dim * (head_dim + part)
                filtered = ahead(q, part * head_dim)
                squares = f32(0)
                for i in range(head_dim):
                    filtered[i] = x[i] * filters[(taps - 1) * heads * channels + column + i]
                for tap in range(taps - 1):
                    past = ahead(state, history + tap * channels)
                    weights = ahead(filters, tap * heads * channels + column)
                    newer = ahead(past, channels) if tap < taps - 2 else x
                    for i in range(head_dim):
                        filtered[i] += past[i] * weights[i]
                        past[i] = newer[i]
                for i in range(head_dim):
                    filtered[i] *= sigmoid(filtered[i])
                    squares += filtered[i] * filtered[i]
                if part < 2:
                    scale = f32(1) / np.sqrt((squares + f32(1e-6)) * f32(1 if part else head_dim))
                    for i in range(head_dim):
                        filtered[i] *= scale

            gate = pointer(gates + row * gates_stride, np.float32)
            strength = gate[head]
            decay = exp(gate[heads + head])
            for j in range(head_dim):
                update[j] = 0
                output[j] = 0
            for i in range(head_dim):
                for j in range(head_dim):
                    update[j] += k[i] * state[i * head_dim + j]
            for j in range(head_dim):
                update[j] = strength * (v[j] - decay * update[j])
            for i in range(head_dim):
                for j in range(head_dim):
                    value = decay * state[i * head_dim + j] + k[i] * update[j]
                    state[i * head_dim + j] = value
                    output[j] += q[i] * value
            for j in range(head_dim):
                pointer(out + row * out_stride, np.float32)[head * head_dim + j] = output[j]

    return kernel
