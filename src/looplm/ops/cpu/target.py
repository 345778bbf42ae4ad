"""Which instructions the kernels use. It follows Numba's target, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES steer it."""

from llvmlite import binding
from numba.core.registry import cpu_target

_X86_PATHS = {"avx512": "avx512bw avx512vnni", "avx-vnni": "avx2 fma avxvnni", "avx2": "avx2 fma"}  # best first
_DOT_PRODUCT = """
define <4 x i32> @dot(<4 x i32> %sums, <16 x i8> %bytes) {
  %wide = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %wide, %wide
  %more = call <4 x i32> @llvm.vector.partial.reduce.add(<4 x i32> %sums, <16 x i32> %squares)
  ret <4 x i32> %more
}"""


def path_for(triple: str, processor: str, features: str) -> str:
    if triple.startswith(("aarch64", "arm64")):
        # On Arm the list of features is partial or empty, and the processor's name implies the rest. So ask LLVM.
        machine = binding.Target.from_triple(triple).create_target_machine(processor, features)
        return "dotprod" if "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PRODUCT)) else "portable"
    return next((path for path, needed in _X86_PATHS.items() if _has(features, needed)), "portable")


def _has(features: str, names: str) -> bool:
    return {f"+{name}" for name in names.split()} <= set(features.split(","))


MACHINE = cpu_target.target_context.codegen().magic_tuple()  # (triple, processor, features)
IS_X86 = MACHINE[0].startswith("x86_64")
PATH = path_for(*MACHINE)
HAS_BF16_DOT = PATH == "avx512" and _has(MACHINE[2], "avx512bf16")
HAS_AMX = HAS_BF16_DOT and _has(MACHINE[2], "amx-tile amx-int8 amx-bf16")
HAS_FLOAT16 = _has(MACHINE[2], "f16c") or PATH == "dotprod"  # an instruction that widens it
LANES = 16 if PATH == "avx512" else 8  # 32-bit values in a vector
