"""transformers' model classes, around a `Network`.

A wrapper shares the network's modules and parameters, under the same names. So transformers' own loader reads our
checkpoints, what it saves is one of ours, and a change to the wrapper, such as PEFT's, is a change to the network.
"""

import math
import warnings
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from looplm.checkpoint.generation import generation_settings
from looplm.checkpoint.memory import require_unaltered
from looplm.checkpoint.model import Model
from looplm.checkpoint.source import first_few
from looplm.data import NO_LOSS
from looplm.hf.config import LoopLMConfig
from looplm.hf.run import Call
from looplm.hf.views import HeadWithGain, InputTable, logits_of, mark_linear_maps, resized
from looplm.model.network import Network
from looplm.model.packed_memory import prompt_mask as prompt_before
from looplm.util.errors import LooplmError, LooplmWarning

_old_cache_name = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


class LoopLMPreTrainedModel(PreTrainedModel):
    config: LoopLMConfig
    network: Network
    input_table: InputTable
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: LoopLMConfig, network: Network | None = None) -> None:
        super().__init__(config)
        if network is None:
            network = _new_network(config)
            mark_linear_maps(network)
        self.__dict__["network"] = network  # not as a child, which would lengthen every name
        self._parameters = network._parameters
        self._modules = network._modules
        self.gradient_checkpointing = False
        self.__dict__["input_table"] = InputTable(network)
        if network.spec.unit_head and "lm_head" not in self._modules:
            self.lm_head = HeadWithGain(network)
        self._tied_weights_keys = self.get_expanded_tied_weights_keys()
        self._keys_to_ignore_on_save = {name for name, _ in network.named_buffers()}  # the spec alone gives them
        self._keys_to_ignore_on_load_missing = self._keys_to_ignore_on_save
        self.post_init()

    @classmethod
    def from_pretrained(cls, path: Any, *arguments: Any, output_loading_info: bool = False, **options: Any) -> Any:
        """transformers would only warn of a missing tensor, and leave it without a value."""
        model, found = super().from_pretrained(path, *arguments, output_loading_info=True, **options)
        for kind, problem in ("missing_keys", "missing"), ("unexpected_keys", "left-over"):
            if found[kind]:
                raise LooplmError(f"{path}: {problem} tensor {first_few(sorted(found[kind]))}")
        if found["mismatched_keys"]:
            raise LooplmError(f"{path}: some tensors have other shapes than the config gives")
        return (model, found) if output_loading_info else model

    def _init_weights(self, module: nn.Module) -> None:
        """The network has drawn its own."""

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """A head may be the embedding, and a loop may end in the final norm."""
        first_names = {parameter: name for name, parameter in self.named_parameters()}
        uses = self.named_parameters(remove_duplicate=False)
        return {name: first_names[parameter] for name, parameter in uses if name != first_names[parameter]}

    def train(self, mode: bool = True) -> Self:
        self.network.training = mode
        return super().train(mode)

    def get_input_embeddings(self) -> nn.Module:
        return self.input_table

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head if self.network.spec.unit_head else self.head

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Any:
        network = self.network
        multiple = pad_to_multiple_of or 1
        tokens = multiple * math.ceil((new_num_tokens or network.spec.vocab_size) / multiple)
        if tokens == network.spec.vocab_size:
            return self.input_table
        network.spec = network.spec.replace(vocab_size=tokens)
        network.embedding = resized(network.embedding, tokens)
        network.head.weight = network.embedding if network.spec.tied_head else resized(network.head.weight, tokens)
        vars(network.head)["out_features"] = tokens
        if network.head.has_gain:
            network.head.gain = resized(network.head.gain, tokens)
        self.config.describe(network.spec)
        return self.input_table

    def last_states(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        loops: int | None = None,
        exit_threshold: float | None = None,
        prompt_mask: Tensor | None = None,
        **for_other_models: Any,
    ) -> BaseModelOutputWithPast:
        """`hidden_states` are the embedding, the state after each loop, and what the head sees."""
        network = self.network
        config = self.config
        ids = _checked_ids(network, input_ids, inputs_embeds)
        if use_cache is None:
            use_cache = config.use_cache and not self.training
        if use_cache and cache is None and not network.spec.in_place:
            cache = DynamicCache()
        call = Call(
            network,
            ids,
            network.spec.checked_loops(config.loops if loops is None else loops),
            config.exit_threshold if exit_threshold is None else exit_threshold,
            attention_mask=attention_mask,
            position_ids=position_ids,
            prompt_mask=prompt_mask,
            cache=cache,
            recompute=self.gradient_checkpointing and self.training and cache is None,
        )
        vectors = self.input_table(ids.long()) if inputs_embeds is None else inputs_embeds
        x = network.from_vectors(F.pad(vectors, (0, 0, network.spec.scratch, 0)), call.rows)
        keeps_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states = [x]
        for readout in call.readouts(x, network.noise(x, call.rows.position, seed=None)):
            if keeps_states:
                states.append(readout.state["hidden"])
        kept = (*(each[:, network.spec.scratch :] for each in states), readout.hidden) if keeps_states else None
        return BaseModelOutputWithPast(last_hidden_state=readout.hidden, cache=cache, hidden_states=kept)


class LoopLMModel(LoopLMPreTrainedModel):
    """It stops before the head."""

    forward = _old_cache_name(can_return_tuple(LoopLMPreTrainedModel.last_states))


class LoopLMForCausalLM(LoopLMPreTrainedModel, GenerationMixin):
    @property
    def base_model(self) -> LoopLMModel:
        """The same network without its head, which TRL runs so as not to hold all logits."""
        if "headless" not in self.__dict__:
            self.__dict__["headless"] = LoopLMModel(self.config, self.network)
        headless = self.__dict__["headless"]
        headless.config = self.config
        headless.training = self.training
        headless.gradient_checkpointing = self.gradient_checkpointing
        return headless

    @_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loops: int | None = None,
        exit_threshold: float | None = None,
        prompt_mask: Tensor | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """`loops`, `exit_threshold` and `prompt_mask` are as for `Model`. The loss is the last readout's."""
        spec = self.network.spec
        if spec.prefix_lm and prompt_mask is None and labels is not None:
            prompt_mask = prompt_before(F.pad(labels[:, 1:] != NO_LOSS, (0, 1)), position_ids)
        states = self.last_states(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache,
            loops=loops,
            exit_threshold=exit_threshold,
            prompt_mask=prompt_mask,
            **options,
        )
        logits = logits_of(self.network, slice_logits_to_keep(states.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            unshifted = {"shift_labels": labels} if spec.in_place else {}  # each position predicts its own answer
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=spec.vocab_size, **options | unshifted)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=states.cache, hidden_states=states.hidden_states)

    def _prepare_model_inputs(self, *arguments: Any, **options: Any) -> Any:
        """`generate` calls this once, with the prompt."""
        spec = self.network.spec
        spec.require_kind(in_place=False)
        if spec.kv.is_engine_only:
            message = f"under transformers, kv '{spec.kv.kind}' runs as 'per-loop'; looplm.LLM follows the rule itself"
            warnings.warn(message, LooplmWarning, stacklevel=1)
        prompt, name, others = super()._prepare_model_inputs(*arguments, **options)
        if spec.prefix_lm:
            others.setdefault("prompt_mask", torch.ones(prompt.shape[:2], dtype=torch.bool, device=prompt.device))
        return prompt, name, others


def wrap(model: Model) -> LoopLMForCausalLM:
    """A model from `looplm.load` or `looplm.build`, so of any family, for transformers. They share their weights."""
    require_unaltered(model)
    network = Network(model.spec)
    network.assign(lambda name: model.get_parameter(name).detach())
    mark_linear_maps(network)
    config = LoopLMConfig(spec=model.spec.model_dump(mode="json"), dtype=model.embedding.dtype)
    wrapped = LoopLMForCausalLM(config, network.to(model.embedding.device))
    wrapped.generation_config = GenerationConfig.from_dict(generation_settings(model.companions))
    return wrapped.train(model.training)


def _new_network(config: LoopLMConfig) -> Network:
    """It has random weights, unless transformers is about to load others."""
    is_loading = torch.get_default_device().type == "meta"
    with torch.device("cpu"):  # for the constants that a part may make
        network = Network(config.model_spec())
        if not is_loading:
            network.initialize(int(torch.randint(1 << 62, ())))
    return network if is_loading else network.to(torch.get_default_device())


def _checked_ids(network: Network, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """Embeddings have no ids, so zeros stand for their shape."""
    if inputs_embeds is not None and input_ids is None:
        return torch.zeros(inputs_embeds.shape[:2], dtype=torch.long, device=inputs_embeds.device)
    if inputs_embeds is not None or input_ids is None:
        raise LooplmError("give either input_ids or inputs_embeds")
    network.check_ids(input_ids)
    return input_ids
