"""`looplm train`"""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from looplm.cli.compare import show_outcome
from looplm.cli.output import write
lazy from looplm.experiments import run_experiment
lazy from looplm.train import train as run_training
lazy from looplm.train.recipe import open_start

Start = Annotated[str, Argument(metavar="START", help="A design's name such as ouro, a TOML recipe, or a MODEL.")]
Whole = int | None
Number = float | None
Name = str | None
Switch = bool | None


def train(
    start: Start,
    out: Annotated[str, Option(help="The run's folder, which is itself a MODEL.")],
    data: Annotated[
        list[str] | None, Option(help="A file, a folder, a URL, hf:owner/name or task:NAME. May be repeated.")
    ] = None,
    steps: Annotated[Whole, Option(help="300 by default. A recipe's stages share them in proportion.")] = None,
    tokens: Annotated[Name, Option(metavar="N", help="A budget in place of --steps, such as 500M or 2e9.")] = None,
    flops: Annotated[
        Name, Option(metavar="N", help="Or one in FLOPs: a teacher's too, and as if no token were skipped.")
    ] = None,
    minutes: Annotated[Number, Option(help="Or one in time. Compiling, validation and saves come on top.")] = None,
    epochs: Annotated[Number, Option(help="Or one in passes over the data.")] = None,
    seed: Annotated[Whole, Option(help="0 by default.")] = None,
    seeds: Annotated[Whole, Option(help="Train this many seeds, each into OUT/VARIANT/seed-N.")] = None,
    variant: Annotated[list[str] | None, Option(help="Train only this variant of a recipe. May be repeated.")] = None,
    size: Annotated[Whole, Option(help="A design's one dial: the width is 64 times it. 3 by default.")] = None,
    vocab_size: Annotated[Whole, Option(help="Of a design and its new tokenizer: by default up to 4096.")] = None,
    tokenizer: Annotated[Name, Option(help="Take the tokenizer of this MODEL, rather than train one.")] = None,
    chat_template: Annotated[Name, Option(help="chatml, a Jinja file or a MODEL. It is saved with the model.")] = None,
    validation: Annotated[list[str] | None, Option(help="Data to validate on. By default some is held out.")] = None,
    overlong: Annotated[Name, Option(help="For examples over the context: refuse (default), truncate or drop.")] = None,
    batch: Annotated[Whole, Option(help="Rows in a step, over all ranks. By default 4096 tokens' worth.")] = None,
    context: Annotated[Whole, Option(help="Tokens in a row. By default 256, or what the examples need.")] = None,
    objective: Annotated[
        Name,
        Option(
            help="final, per-loop, self-distill (early loops learn from the last), entropy, exits (entropy, with "
            "tokens leaving), gate, ponder, act, expert-choice, token-choice or segments."
        ),
    ] = None,
    teacher: Annotated[
        Name, Option(metavar="MODEL", help="Learn its predictions. It needs the same vocabulary.")
    ] = None,
    teacher_weight: Annotated[Number, Option(help="The teacher's share of the loss. 0.9 by default.")] = None,
    teacher_temperature: Annotated[Number, Option(help="Softens the teacher and the student. 1 by default.")] = None,
    loops: Annotated[Whole, Option(help="The depth, or the mean of a random one.")] = None,
    depth: Annotated[Name, Option(help="fixed, poisson or log-normal-poisson.")] = None,
    ramp: Annotated[Number, Option(help="The share of the steps over which the depth grows from 1.")] = None,
    backprop_loops: Annotated[Whole, Option(help="Take gradients through only this many last loops.")] = None,
    lora: Annotated[
        Whole,
        Option(help="Freeze the MODEL, and learn updates of this rank. OUT/adapter has them for PEFT. 0 turns it off."),
    ] = None,
    optimizer: Annotated[Name, Option(help="muon, which is the default without LoRA, or adamw.")] = None,
    lr: Annotated[Number, Option(help="The peak learning rate, on AdamW's scale.")] = None,
    warmup: Annotated[Number, Option(help="The share of the steps over which the rate rises.")] = None,
    decay: Annotated[Number, Option(help="The share of the steps over which it falls.")] = None,
    schedule: Annotated[Name, Option(help="wsd (default) holds the rate, then falls in a line. Or cosine.")] = None,
    decay_to: Annotated[Number, Option(help="The share of the peak rate that it falls to. 0 by default.")] = None,
    weight_decay: Annotated[Number, Option(help="0.1 for a design, and 0 for a MODEL.")] = None,
    micro_batch: Annotated[Whole, Option(help="Rows at once. By default as many as are fast and fit.")] = None,
    recompute: Annotated[Switch, Option(help="Recompute each loop. By default only if memory is short.")] = None,
    device: Annotated[Name, Option(help="cpu, cuda, cuda:N or mps. By default auto: a GPU if there is one.")] = None,
    dtype: Annotated[Name, Option(help="Of the products: bfloat16 where it is faster, else float32.")] = None,
    compile: Annotated[Switch, Option(help="Use torch.compile. By default for runs that repay it.")] = None,
    shard: Annotated[Switch, Option(help="Under torchrun, split the model over the ranks (FSDP2).")] = None,
    regather: Annotated[Switch, Option(help="With --shard, gather at every loop. Only if memory is short.")] = None,
    save_every: Annotated[Whole, Option(help="Steps between saves. By default five minutes' worth.")] = None,
    save_dtype: Annotated[Name, Option(help="bfloat16 halves the saved model, and rounds it.")] = None,
    keep_best: Annotated[Switch, Option(help="Also keep the model that validates best, in OUT/best.")] = None,
    keep_last: Annotated[Whole, Option(help="Also keep the models of this many last saves, in OUT/saves.")] = None,
    eval_every: Annotated[Whole, Option(help="Steps between validations.")] = None,
    sample: Annotated[bool, Option(help="End with a sample of the model's text.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the result as one line of JSON.")] = False,
) -> None:
    """Train a design or a recipe, or fine-tune a MODEL. The same command again resumes.

    Settings follow a source after a colon, as in pairs.csv:question=problem,answer=solution. FIELD=COLUMN reads a
    field (text, messages, prompt, completion, question, answer, system, input_ids...) from a column of another name.
    streaming=true reads it while training, and keeps none of it on disk. skip_bad=true leaves out bad records.
    dtype=uint32 is for a .bin of such token ids. hf: also takes name, split, revision, data_dir and data_files.

    The rate rises over 0.03 of the steps, and falls over the last 0.6. Its peak is 0.1 / sqrt(width) for a design, and
    for a MODEL 0.1 / width, or 1 / width with LoRA. A longer run or a smaller batch does better with less. Muon takes
    the blocks' matrices, and AdamW (betas 0.8 and 0.95) the rest. LoRA leaves experts, norms, gates, the embedding and
    the head frozen. A MODEL's context is what it was trained at, or 512.

    poisson draws max(1, Poisson(loops)). log-normal-poisson draws 1 + Poisson(e^t), with t normal around
    ln(loops) - 1/8 and a deviation of 1/2. With a random depth and state, --backprop-loops is half of loops, 4 to 8.
    """
    settings: dict[str, Any] = {name: value for name, value in locals().items() if name != "as_json"}

    del settings["seeds"], settings["variant"]
    if seeds is not None or open_start(start)[0].experiment:
        del settings["sample"]
        outcome = run_experiment(seeds=seeds, variants=variant or (), **settings)
        if outcome:
            show_outcome(outcome, out, as_json)
        return
    if variant:
        raise BadParameter(f"--variant chooses among a recipe's variants, and {start} has none")
    summary = run_training(**settings)
    if summary is None:  # under torchrun, the first rank alone reports
        return
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    lines = [f"{summary.steps} steps, {summary.tokens:,} tokens, {summary.tokens_per_second:,.0f} tokens per second"]
    if summary.validation_loss is not None:
        bits = summary.validation_bits_per_byte
        lines.append(f"validation loss {summary.validation_loss:.3f}, {bits:.3f} bits per byte")
    lines.append(f"saved in {out}, with log.jsonl and loss.png")
    if summary.sample:
        lines.append(f"\n{summary.sample}")
    write("\n".join(lines) + "\n", sys.stdout)
