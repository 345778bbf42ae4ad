"""What a model is. Nothing here imports torch."""

from looplm.spec.design import design
from looplm.spec.model import ModelSpec, StageSpec
from looplm.spec.presets import PRESETS, preset

__all__ = ["PRESETS", "ModelSpec", "StageSpec", "design", "preset"]
