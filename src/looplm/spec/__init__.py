"""What a model is. Nothing here imports torch until a module is built."""

from looplm.spec.design import design
from looplm.spec.model import ModelSpec
from looplm.spec.presets import PRESETS, TEXT_PRESETS, preset
from looplm.spec.stage import BlockSpec, StageSpec

__all__ = ["PRESETS", "TEXT_PRESETS", "BlockSpec", "ModelSpec", "StageSpec", "design", "preset"]
