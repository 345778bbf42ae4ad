"""Reruns the kernels' tests as Numba compiles them for lesser processors, where this one can run that code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from looplm.ops.cpu.target import HAS_BF16_DOT, MACHINE, PATH

KERNEL_TESTS = [str(Path(__file__).with_name(name)) for name in ("test_kernels.py", "test_linear.py")]
PROCESSORS = {  # -> its features, the path that they select, and the kernels that differ there
    "icelake-server": ("+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni,+avx2,+fma", "avx512", "independent and 16"),
    "alderlake": ("+avx2,+fma,+avxvnni", "avx-vnni", "independent and (8 or 4) or saturate"),
    "haswell": ("+avx2,+fma", "avx2", "not threads and not calibration"),
    "x86-64": ("+sse2", "portable", "independent or saturate or nan or attention"),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels(name):
    features, path, selection = PROCESSORS[name]
    if not set(features.split(",")) <= set(MACHINE[2].split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    if path == PATH and not HAS_BF16_DOT:
        pytest.skip(f"the kernels' own tests take the {path} path on this processor")
    program = f"""
import sys, pytest
from looplm.ops.cpu.target import HAS_BF16_DOT, PATH
assert (PATH, HAS_BF16_DOT) == ({path!r}, False)
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", "-k", {selection!r}, *{KERNEL_TESTS!r}]))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
