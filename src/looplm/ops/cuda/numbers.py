"""Number formats, as a card and as Triton's interpreter handle them, and the layout of a row's view."""

import triton
import triton.language as tl

from looplm.ops.paging import VIEW_WORDS

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(-3e38)
# The words of a row's view, as in `paging`. Row t also says where team t starts, and how many rows it has.
TABLE, SETTLED, TAIL, POSITION, SLOT, TEAM_FIRST, TEAM_SIZE, WORDS = map(tl.constexpr, range(VIEW_WORDS + 3))


@triton.jit
def operand(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """As `tl.dot` takes it: float32 if precise, and otherwise rounded to bfloat16."""
    if PRECISE:
        result = x.to(tl.float32)
    elif INTERPRETED:  # which has no bfloat16 arithmetic, and whose conversion truncates
        wide = x.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(wide == wide, bits.to(tl.float32, bitcast=True), wide)
    else:
        result = x.to(tl.bfloat16)
    return result


@triton.jit
def store_rounded(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """To float32 or to bfloat16."""
    tl.store(pointers, operand(x, pointers.dtype.element_ty == tl.float32), mask)


@triton.jit
def floats_at(address: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32)) if PRECISE else address.to(tl.pointer_type(tl.bfloat16))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """mask & flag, for a scalar flag, which the interpreter would turn into integers."""
    return tl.where(flag, mask, False)
