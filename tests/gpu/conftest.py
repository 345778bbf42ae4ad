import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from inspect import getmembers
from unittest.mock import patch

import numpy as np
import pytest
lazy from triton import language
lazy from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def dot_as_on_a_card():
    """Triton's interpreter calls BLAS, which rounds a row by its place in the tile. A card treats all rows alike."""
    with patch.object(np, "matmul", lambda a, b, dtype=None: (a[:, :, None] * b).sum(1, dtype=dtype)):
        yield


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Spare Triton's interpreter work that changes no result, and is over half of its time."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        return
    builder = interpreter.interpreter_builder
    # It works out whether each integer operation overflows, and outside its debug mode drops the answer.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    # At each call of a kernel or its helpers, it searches the whole language for the functions to replace.
    builtins_of = cache(lambda part: [name for name, member in getmembers(part) if language.core.is_builtin(member)])

    def patch_builtins(part, builder, scope):
        for name in builtins_of(part):
            if language.core.is_builtin(member := getattr(part, name)):
                interpreter._patch_attr(part, name, member, builder, scope)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)
