"""Which instructions the kernels use. It follows Numba's target, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES steer it."""

from numba.core.registry import cpu_target

MACHINE = cpu_target.target_context.codegen().magic_tuple()  # (triple, processor, features)
_features = {name[1:] for name in MACHINE[2].split(",") if name.startswith("+")}

IS_X86 = MACHINE[0].startswith("x86_64")
if {"avx512bw", "avx512vnni"} <= _features:
    PATH = "avx512"
elif {"avx2", "fma"} <= _features:
    PATH = "avx2"
else:
    PATH = "portable"
HAS_BF16_DOT = PATH == "avx512" and "avx512bf16" in _features
LANES = 16 if PATH == "avx512" else 8  # 32-bit values in a vector
