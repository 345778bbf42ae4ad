import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.triton
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles_ahead_of_time(capability):
    pytest.importorskip("triton")
    command = [sys.executable, str(Path(__file__).with_name("compile_ahead.py")), capability]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = {"_multiply", "_reduce", "_swiglu", "_write", "_attend", "_combine", "_gather", "_recur", "_sample"}
    assert set(done.stdout.split()) == kernels | {"_history", "_unmix"}
