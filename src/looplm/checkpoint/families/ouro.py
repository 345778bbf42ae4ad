"""Ouro: a Llama stack with norms around each branch, looped, with an exit gate."""

from collections.abc import Collection

from looplm.checkpoint.config import Config
from looplm.checkpoint.families import llama, qwen
from looplm.checkpoint.families.common import Piece, Translation
from looplm.spec import ModelSpec


def ouro(config: Config, tensors: Collection[str]) -> Translation:
    # With these the authors' code picks among loops that have all run, while our exits skip the rest.
    if config.get("early_exit_threshold", float, 1) != 1:
        raise config.refusal("early_exit_threshold", "set it to 1.0, and ask for early exits with exit_threshold")
    if "early_exit_step" in config:
        raise config.refusal("early_exit_step", "remove it, and ask for fewer loops with loops")
    config.off("use_weighted_exit")
    config.ignore(["chunk_size"])
    fields = llama.fields(config, windows=qwen.windows(config))
    # A derivative keeps the model type, and adds these.
    config.off("value_residual_mix", "use_loop_embeddings", "input_embedding_injection_coefficient")
    config.only(embedding_size=fields["width"], ffn_gated=True)

    loops = config.size("total_ut_steps", 4)
    spec = ModelSpec(
        **fields, loops=loops, trained_loops=(1, loops), carry="norm", norms="around-branch", halting="gate"
    )
    translation = llama.translation(spec, tensors)
    translation.sources["stages.0.halting.weight"] = [Piece("model.early_exit_gate.weight", (1, spec.width))]
    translation.sources["stages.0.halting.bias"] = [Piece("model.early_exit_gate.bias")]
    translation.chat_sampling = {"temperature": 1.0, "top_p": 0.7}
    return translation
