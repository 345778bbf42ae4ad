"""Importing this registers our checkpoints with transformers' `Auto` classes.

    import looplm.hf
    model = AutoModelForCausalLM.from_pretrained("runs/first")

The classes wrap the one model, under its own parameter names, and define nothing of its function.
"""

from importlib.util import find_spec

if not find_spec("transformers"):
    raise ModuleNotFoundError("looplm.hf needs transformers: pip install 'looplm[hf]'", name="transformers")

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from looplm.hf.config import LoopLMConfig
from looplm.hf.models import LoopLMForCausalLM, LoopLMModel, wrap

__all__ = ["LoopLMConfig", "LoopLMForCausalLM", "LoopLMModel", "wrap"]

AutoConfig.register(LoopLMConfig.model_type, LoopLMConfig)
AutoModel.register(LoopLMConfig, LoopLMModel)
AutoModelForCausalLM.register(LoopLMConfig, LoopLMForCausalLM)
