"""Our config.json, as transformers reads and writes it."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from looplm.checkpoint.folder import weights_file
from looplm.checkpoint.tensors import WEIGHTS
from looplm.checkpoint.translation import FORMAT_VERSION, MODEL_TYPE, translate
from looplm.spec import ModelSpec

_NOT_SAVED = ("loops", "exit_threshold", "transformers_weights")


class LoopLMConfig(PreTrainedConfig):
    """`spec` defines the model. `loops` and `exit_threshold` are defaults for each call, and are not saved."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012
    auto_map: ClassVar[dict[str, str]] = {}  # TRL looks here for code that comes with the checkpoint, and there is none

    spec: dict[str, Any] | None = None
    architectures: list[str] | None = None
    format_version: int = FORMAT_VERSION
    loops: int | None = None
    exit_threshold: float | None = None
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **values: Any) -> None:
        weights = weights_file({"model_type": MODEL_TYPE, "weights": values.pop("weights", None)})
        if weights != WEIGHTS:  # older releases took turns between two names
            values["transformers_weights"] = weights
        values["companions"] = {}  # the files beside what transformers saves are the user's
        self.architectures = self.architectures or ["LoopLMForCausalLM"]  # TRL reads it
        super().__post_init__(**values)
        if self.spec is not None:
            self.describe(self.model_spec())

    def model_spec(self) -> ModelSpec:
        return translate({"model_type": MODEL_TYPE, "format_version": self.format_version, "spec": self.spec}).spec

    def describe(self, spec: ModelSpec) -> None:
        """Sets `spec`, and the figures that other libraries look for under transformers' usual names."""
        self.spec = spec.model_dump(mode="json")
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.width
        self.num_hidden_layers = spec.blocks
        self.max_position_embeddings = spec.context
        self.tie_word_embeddings = spec.tied_head
        self.final_logit_softcapping = spec.logit_cap

    def to_diff_dict(self) -> dict[str, Any]:
        """What config.json holds."""
        return {key: value for key, value in super().to_diff_dict().items() if key not in _NOT_SAVED}
