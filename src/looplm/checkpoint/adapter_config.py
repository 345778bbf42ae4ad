"""A PEFT adapter's config: its base model, and how its LoRA is scaled. Nothing here imports torch."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from looplm.checkpoint.config import Config
from looplm.util.atomic import FilesChangedError
from looplm.util.errors import LooplmError
from looplm.util.files import read_json

ADAPTER_CONFIG = "adapter_config.json"

_NOT_IMPLEMENTED = """
    alora_invocation_tokens arrow_config kasa_config layer_replication megatron_config monteclora_config
    target_parameters trainable_token_indices use_bdlora use_qalora
    """.split()  # noqa: SIM905
# These are for training alone, or say which tensors the adapter has, as the tensors themselves do.
_INERT = """
    astra_config auto_mapping bias corda_config ensure_weight_tying eva_config fan_in_fan_out inference_mode
    layers_pattern loftq_config lora_bias lora_dropout lora_ga_config megatron_core modules_to_save peft_version
    qalora_group_size r rank_pattern runtime_config velora_config
    """.split()  # noqa: SIM905
# Any other start, such as PiSSA's, changes the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdapterConfig:
    folder: Path
    base: str  # a folder or a Hugging Face id
    alpha: float
    alphas: dict[re.Pattern[str], float]  # for the modules that match; the first wins
    is_rank_stabilized: bool
    is_dora: bool
    in_every_layer: Sequence[str]  # modules, such as q_proj, that it is known to adapt wherever they stand
    unknown_keys: Sequence[str]

    def scale(self, module: str, rank: int) -> float:
        alpha = next((value for pattern, value in self.alphas.items() if pattern.match(module)), self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)

    @contextmanager
    def opening_base(self) -> Iterator[None]:
        """The user did not name the base, so a complaint about it says where the name stands."""
        try:
            yield
        except FilesChangedError:
            raise
        except LooplmError as error:
            raise LooplmError(f"the base_model_name_or_path in {self.folder / ADAPTER_CONFIG}: {error}") from None


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    values = read_json(path)
    try:
        return _parsed(Config(values), folder)
    except LooplmError as error:
        raise LooplmError(f"{path}: {error}") from None


def _parsed(config: Config, folder: Path) -> AdapterConfig:
    config.only(peft_type="LORA", task_type="CAUSAL_LM")
    config.off(*_NOT_IMPLEMENTED)
    if config.peek("init_lora_weights") not in (None, *_PLAIN_STARTS):
        raise config.refusal(
            "init_lora_weights", "save it as a plain LoRA, with path_initial_model_for_weight_conversion"
        )
    config.ignore([*_INERT, "init_lora_weights"])
    alphas = config.section("alpha_pattern")
    return AdapterConfig(
        folder,
        _base(config, folder),
        alpha=config.get("lora_alpha", float, 8),
        alphas={_pattern(key): alphas.get(key, float) for key in config.get("alpha_pattern", dict, {})},
        is_rank_stabilized=config.get("use_rslora", bool, False),
        is_dora=config.get("use_dora", bool, False),
        in_every_layer=_in_every_layer(config),
        unknown_keys=[key for key in config.finish() if config.peek(key)],  # PEFT writes every option that is off
    )


def _base(config: Config, folder: Path) -> str:
    base = config.get("base_model_name_or_path", str)
    if base.lower().endswith(".gguf"):
        raise LooplmError("an adapter is merged into safetensors, not into a GGUF file; change base_model_name_or_path")
    if base and not os.path.isdir(base) and os.path.isdir(folder / base):
        base = str(folder / base)
    config.ignore(["revision"])
    if config.peek("revision") not in (None, "main") and not os.path.isdir(base):
        raise config.refusal("revision", "download that revision, and give its folder as base_model_name_or_path")
    return base


def _pattern(key: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({key})$")
    except re.error as error:
        raise LooplmError(f"alpha_pattern has {key!r:.60}, which is no regular expression: {error}") from None


def _in_every_layer(config: Config) -> list[str]:
    config.ignore(["target_modules", "exclude_modules", "layers_to_transform"])
    targets = config.peek("target_modules")
    if not isinstance(targets, list) or "exclude_modules" in config or "layers_to_transform" in config:
        return []
    return targets
