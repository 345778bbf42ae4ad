"""looplm: a toolkit for looped (recurrent-depth) transformers.

The imports are lazy, so that `looplm --help` does not wait for torch.
"""

from looplm.util.errors import LooplmError, LooplmWarning
lazy from looplm.checkpoint.model import Model, build, load
lazy from looplm.llm import LLM
lazy from looplm.llm.results import Result
lazy from looplm.spec import PRESETS, TEXT_PRESETS, ModelSpec

lazy from . import (
    convert,
    data,
    evaluate,
    experiments,
    export,
    inspect,
    parts,
    plan,
    rl,
    solve,
    tasks,
    testing,
    train,
    tune,
)

__all__ = ["LLM", "PRESETS", "LooplmError", "LooplmWarning", "Model", "ModelSpec", "Result", "build", "load"]
__all__ += ["convert", "data", "evaluate", "export", "inspect", "parts", "plan", "rl", "solve", "tasks", "testing"]
__all__ += ["TEXT_PRESETS", "experiments", "train", "tune"]
