"""`looplm plan`"""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from looplm.cli.output import note
from looplm.util.errors import LooplmError
lazy from looplm.checkpoint.locate import BUNDLED
lazy from looplm.checkpoint.opening import open_source
lazy from looplm.checkpoint.translation import read_expert_bits, read_spec
lazy from looplm.data import vocabulary_size
lazy from looplm.plan import text
lazy from looplm.plan.match import match
lazy from looplm.plan.report import DEFAULT_CONTEXT, Job, report
lazy from looplm.spec import PRESETS, ModelSpec
lazy from looplm.spec.design import from_fields
lazy from looplm.spec.recipe_file import TRAINING_SIZE, TRAINING_VOCAB, RecipeFile, read_recipe_file
lazy from looplm.train.step_timer import default_dtype, step_seconds
lazy from looplm.util.atomic import creating, require_unused
lazy from looplm.util.machine import available_memory, parse_bytes
lazy from looplm.util.tables import print_all

Source = Annotated[str, Argument(metavar="MODEL_OR_DESIGN", help="A MODEL, a design's name, or a TOML design.")]
Whole = int | None
Name = str | None
_MATCH_CONTEXT = 256  # both as `looplm train` has them
_MATCH_BATCH = 16
LEAST_VOCAB = 261  # of a new tokenizer; `looplm.data`, which says so, would import torch


def plan(
    source: Source,
    size: Annotated[Whole, Option(help="A design's one dial: the width is 64 times it. 3 for a preset.")] = None,
    vocab_size: Annotated[Whole, Option(help="A design's tokens. By default as many as training aims for.")] = None,
    loops: Annotated[Whole, Option(help="The depth. By default the model's.")] = None,
    context: Annotated[Whole, Option(help="Tokens in a sequence. By default up to 4096, or 256 with --match.")] = None,
    prompt: Annotated[Whole, Option(help="How many of them are prompt, for last-loop. By default half.")] = None,
    sequences: Annotated[Whole, Option(help="How many are decoded at once.")] = None,
    kv: Annotated[Name, Option(help="Another KV rule, such as shared, last-loop or modulo:4.")] = None,
    dtype: Annotated[Name, Option(help="bfloat16 (the default) or float32.")] = None,
    quantize: Annotated[Name, Option(help="int8 or int4 weights for decoding.")] = None,
    cache_dtype: Annotated[Name, Option(help="An int8 or residual cache for decoding.")] = None,
    memory: Annotated[Name, Option(help="What it must fit in, such as 8GB. By default what is free here.")] = None,
    micro_batch: Annotated[Whole, Option(help="Sequences trained at once: 1, or a quarter of --batch.")] = None,
    recompute: Annotated[bool | None, Option(help="Recompute each loop in training. On with --match.")] = None,
    backprop_loops: Annotated[Whole, Option(help="Take gradients through only this many last loops.")] = None,
    match: Annotated[bool, Option("--match", help="Find a looped design with this unlooped one's step time.")] = False,
    measure: Annotated[bool, Option("--measure", help="With --match: time real training steps.")] = False,
    batch: Annotated[Whole, Option(help="With --match: sequences in a step. 16 by default.")] = None,
    candidate: Annotated[list[str] | None, Option(help="With --match: also try WIDTHxBLOCKS. May be repeated.")] = None,
    out: Annotated[Path | None, Option(help="With --match: a new TOML file for the match.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as one line of JSON.")] = False,
) -> None:
    """Parameters, FLOPs, cache and memory, from the config alone.

    FLOPs count matrix products, a multiply-add as two, with every token running every loop. Those of decoding are for
    the context's last token; those of training are the mean over it, forward and backward.

    The weights for decoding leave out an untied embedding. Windows and recurrent states add no cache for a token.
    Training's memory is a micro-batch's activations, float32 weights, gradients, the optimiser's state and a chunk of
    logits. A retrofitted OLMo's query and key norms are not in its config, and are not counted.

    --match tries six widths, each at the depth at which a step takes as long as the reference's. Of those within 3%, it
    picks the nearest in proportions to the halved model. Its columns are relative to the reference.
    """

    matching: dict[str, Any] = {"measure": measure or None, "batch": batch, "candidate": candidate or None, "out": out}
    decoding: dict[str, Any] = {
        "prompt": prompt,
        "sequences": sequences,
        "quantize": quantize,
        "cache_dtype": cache_dtype,
    }
    unused = decoding | {"loops": loops, "kv": kv, "memory": memory, "backprop_loops": backprop_loops}
    idle = [name for name, value in (unused if match else matching).items() if value is not None]
    if idle:
        raise LooplmError(f"--{idle[0].replace('_', '-')} {'does not apply with' if match else 'needs'} --match")
    if memory and re.fullmatch(r"[0-9]*\.?[0-9]+", memory.strip()) and float(memory) < 1e6:
        raise LooplmError(f"--memory {memory} needs a unit, such as {memory}GB")
    spec, expert_bits = _read(source, loops, size=size, vocab_size=vocab_size)
    spec = spec.with_options(kv=kv)
    if match:
        batch = _MATCH_BATCH if batch is None else batch
        micro_batch = (batch // 4 if batch > 0 and batch % 4 == 0 else 1) if micro_batch is None else micro_batch
    if measure and not dtype:
        dtype = default_dtype()
    job = Job(
        context=min(spec.context, _MATCH_CONTEXT if match else DEFAULT_CONTEXT) if context is None else context,
        memory=available_memory() if memory is None else parse_bytes(memory),
        dtype=dtype and dtype.lower(),
        expert_bits=None if dtype and not quantize else expert_bits,  # as in `LLM`, a dtype alone expands them
        micro_batch=micro_batch,
        recompute=match if recompute is None else recompute,
        backprop_loops=backprop_loops,
        **decoding,
    )
    if job.context > spec.context:
        raise LooplmError(f"--context {job.context} is more than the model's context of {spec.context}")
    if match:
        _match(spec, job, batch or 0, candidate or [], measure, out and out.expanduser(), as_json)
    elif as_json:
        print(json.dumps(report(spec, job, loops)))
    else:
        name = f"{os.path.basename(os.path.abspath(source))} (width {spec.width}, vocabulary {spec.vocab_size:,})"
        print_all(text.report_tables(name, report(spec, job, loops)))


def _read(source: str, loops: int | None, **options: int | None) -> tuple[ModelSpec, float | None]:
    """The spec, and the bits of experts that are stored quantised."""
    changes = {name: value for name, value in options.items() if value is not None}
    is_file = source.lower().endswith(".toml")
    if is_file or source in PRESETS:
        recipe = read_recipe_file(source) if is_file else RecipeFile({"preset": source, "size": TRAINING_SIZE})
        if "model" not in recipe.top:
            changes |= {} if loops is None else {"loops": loops}
            tokenizer = recipe.settings.get("tokenizer")
            return _as_trained(recipe.design() | changes, tokenizer, source if is_file else None), None
        source = str(recipe.top["model"])
    if re.fullmatch(r"[\w-]+", source) and source not in BUNDLED and not os.path.exists(source):
        raise LooplmError(f"{source!r} is neither a design nor a folder; the designs are {', '.join(PRESETS)}")
    if changes:
        raise LooplmError(f"--{min(changes).replace('_', '-')} is for a design; a checkpoint's size is settled")
    if os.path.basename(source) == "config.json":
        source = os.path.dirname(source) or "."
    spec = read_spec(source)
    return spec, read_expert_bits(source) if spec.mlp.kind == "experts" else None


def _as_trained(fields: dict[str, Any], tokenizer: object, file: str | None) -> ModelSpec:
    """The model that `looplm train` builds from these keys: its vocabulary is that of its tokenizer."""
    spec = from_fields(fields, file)
    if spec.in_place:  # its data decides, and a few ids weigh nothing
        return spec
    if tokenizer is not None:
        companions = open_source(str(tokenizer)).companions
        if "tokenizer.json" not in companions:
            raise LooplmError(f"tokenizer {tokenizer} has no tokenizer.json")
        words = vocabulary_size(companions)
        return spec.replace(vocab_size=max(words, spec.vocab_size) if "vocab_size" in fields else words)
    return spec.replace(vocab_size=max(spec.vocab_size, LEAST_VOCAB if "vocab_size" in fields else TRAINING_VOCAB))


def _match(
    spec: ModelSpec, job: Job, batch: int, candidates: list[str], measure: bool, out: Path | None, as_json: bool
) -> None:
    shapes = []
    for candidate in candidates:
        parts = re.fullmatch(r"([1-9]\d{0,5})[xX,]([1-9]\d{0,3})", candidate.replace(" ", ""))
        if not parts:
            raise LooplmError(f"a candidate is WIDTHxBLOCKS, such as 2304x27, not {candidate!r:.40}")
        shapes.append((int(parts[1]), int(parts[2])))
    if out:
        require_unused(out, folder=False)
        if out.suffix.lower() != ".toml":
            raise LooplmError(f"--out must end in .toml, or looplm train would not take {out} for a design")

    def timer(timed: ModelSpec, micro_batch: int) -> float:
        seconds = step_seconds(timed, micro_batch, job, batch)
        note(f"{timed.width}, {timed.blocks}, {timed.loops} at micro-batch {micro_batch}: {seconds:.3g} s a step")
        return seconds

    found = match(spec, job, batch, shapes, timer if measure else None)
    if as_json:
        print(json.dumps(text.match_json(found, measure)))
    else:
        print_all(text.match_tables(found, measure))
    if out:
        step = {"batch": batch, "micro_batch": found.best.micro_batch, "context": job.context}
        with creating(out, folder=False) as path:
            path.write_text(text.design_file(found.best.spec, step | {"recompute": job.recompute}), "utf-8")
        note(f"wrote {out}; train it with: looplm train {out} --data FILE --out DIR")
