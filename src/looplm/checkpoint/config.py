"""Reads a published config strictly: every key is used, known to change nothing, or refused."""

import json
from collections.abc import Collection
from typing import Any

from looplm.util.errors import LooplmError

_REQUIRED: Any = object()

GENERATION_KEYS = {"eos_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
# What transformers writes into configs and no forward pass in evaluation reads.
_BOOKKEEPING = GENERATION_KEYS | set(
    """
    add_cross_attention architectures attention_dropout attn_implementation auto_map bad_words_ids
    begin_suppress_tokens bos_token_id chunk_size_feed_forward cross_attention_hidden_size decoder_start_token_id
    diversity_penalty dtype early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty
    finetuning_task forced_bos_token_id forced_eos_token_id gradient_checkpointing id2label initializer_range
    is_decoder is_encoder_decoder is_llama_config label2id length_penalty max_length max_new_tokens min_length
    model_name model_type name_or_path no_repeat_ngram_size num_beam_groups num_beams num_return_sequences
    output_attentions
    output_hidden_states output_scores pad_token_id prefix pretraining_tp problem_type remove_invalid_values
    return_dict return_dict_in_generate sep_token_id suppress_tokens task_specific_params
    tf_legacy_loss tie_encoder_decoder tokenizer_class torch_dtype torchscript transformers.js_config
    transformers_version typical_p unk_token_id unsloth_fixed unsloth_version use_bfloat16 use_cache
    """.split()  # noqa: SIM905
)


class Config:
    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._unread = set(self._values) - (set() if prefix else _BOOKKEEPING)
        self._prefix = prefix
        self._sections: list[Config] = []

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get[T](self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        self._unread.discard(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise LooplmError(f"{self._prefix}{key} is missing")
            return default
        value = self._values[key]
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise LooplmError(f"{self._prefix}{key} must be of type {kind.__name__}, not {json.dumps(value):.60}")
        return value

    def size(self, key: str, default: int = _REQUIRED) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise LooplmError(f"{self._prefix}{key} must be positive, not {value}")
        return value

    def section(self, key: str) -> Config:
        self._sections.append(Config(self.get(key, dict, {}), f"{self._prefix}{key}."))
        return self._sections[-1]

    def only(self, **implemented: Any) -> None:
        """Each key must be absent, or have the one value that is implemented."""
        for key, value in implemented.items():
            self._unread.discard(key)
            if self._values.get(key, value) != value:
                raise self.refusal(key, f"only {json.dumps(value)} is")

    def off(self, *switches: str) -> None:
        for key in switches:
            self._unread.discard(key)
            if self._values.get(key):
                raise self.refusal(key)

    def refusal(self, key: str, hint: str = "") -> LooplmError:
        setting = f"{self._prefix}{key} = {json.dumps(self._values[key]):.60}"
        return LooplmError(f"{setting} changes the model and is not implemented" + (hint and f"; {hint}"))

    def ignore(self, keys: Collection[str]) -> None:
        self._unread -= set(keys)

    def finish(self) -> None:
        if unknown := sorted(self._prefix + key for key in self._unread if not key.startswith("_")):
            raise LooplmError(f"unknown key {', '.join(unknown):.200} might change the model; remove it if it does not")
        for section in self._sections:
            section.finish()
