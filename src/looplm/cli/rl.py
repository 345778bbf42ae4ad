"""`looplm rl`"""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from looplm.cli.output import write
from looplm.cli.settings import ModelArgument
from looplm.cli.train import Name, Number, Switch, Whole
lazy from looplm.rl import reinforce
lazy from looplm.util.machine import parse_bytes


def rl(
    model: ModelArgument,
    out: Annotated[str, Option(help="The run's folder, which is itself a MODEL.")],
    task: Annotated[
        Name, Option(help="A generated task such as countdown, or a file of prompts with answers or tests.")
    ] = None,
    reward: Annotated[Name, Option(help="maths, code or FILE.py:FUNCTION. By default it follows the task.")] = None,
    recipe: Annotated[Name, Option(help="A TOML file of settings and stages.")] = None,
    steps: Annotated[Whole, Option(help="200 by default. A recipe's stages share them in proportion.")] = None,
    seed: Annotated[Whole, Option(help="0 by default.")] = None,
    batch: Annotated[Whole, Option(help="Groups in a step whose rewards differ. 32 by default.")] = None,
    group: Annotated[Whole, Option(help="Responses to each prompt. 8 by default.")] = None,
    max_groups: Annotated[Whole, Option(help="The most that a step samples. By default 8 times the batch.")] = None,
    max_tokens: Annotated[Whole, Option(help="In a response. By default the task's, or 512.")] = None,
    temperature: Annotated[Number, Option(help="1 by default. No other sampling setting applies.")] = None,
    chat: Annotated[Switch, Option(help="Use the chat template. By default for files, and not for tasks.")] = None,
    validation: Annotated[Name, Option(help="Problems to validate on. A generated task has its own.")] = None,
    loops: Annotated[Whole, Option(help="The depth, or the mean of a random one.")] = None,
    depth: Annotated[Name, Option(help="fixed (default), poisson or log-normal-poisson.")] = None,
    exit_threshold: Annotated[Number, Option(help="Let tokens leave the loop early.")] = None,
    backprop_loops: Annotated[Whole, Option(help="Take gradients through only this many last loops.")] = None,
    updates: Annotated[Whole, Option(help="In a step, each on its part of the batch. 2 by default.")] = None,
    clip_low: Annotated[Number, Option(help="How far a response's ratio may fall: 0.0003 by default.")] = None,
    clip_high: Annotated[Number, Option(help="How far it may rise: 0.0004 by default.")] = None,
    lora: Annotated[
        Whole, Option(help="Freeze the MODEL, and learn updates of this rank. OUT/adapter has them for PEFT.")
    ] = None,
    optimizer: Annotated[Name, Option(help="muon or adamw.")] = None,
    lr: Annotated[Number, Option(help="The peak rate: 8 / width^2, at most 0.001; 10 times that with LoRA.")] = None,
    test_seconds: Annotated[Number, Option(help="The time for a program and its tests. 10 by default.")] = None,
    test_megabytes: Annotated[Whole, Option(help="The memory for them. 1024 by default.")] = None,
    micro_batch: Annotated[Whole, Option(help="Responses trained on at once. By default as many as fit.")] = None,
    recompute: Annotated[Switch, Option(help="Recompute each loop. By default only if memory is short.")] = None,
    cache_bytes: Annotated[Name, Option(help="The sampler's cache, such as 4GB. By default 1/4 of the free.")] = None,
    dtype: Annotated[Name, Option(help="Of the products: bfloat16 where it is faster, else float32.")] = None,
    device: Annotated[Name, Option(help="cpu, cuda, mps, or by default auto: a GPU if there is one.")] = None,
    shard: Annotated[Switch, Option(help="Under torchrun, split the trainer's model over the ranks.")] = None,
    save_every: Annotated[Whole, Option(help="Steps between saves. By default five minutes' worth.")] = None,
    keep_best: Annotated[Switch, Option(help="Also keep the model that validates best, in OUT/best.")] = None,
    keep_last: Annotated[Whole, Option(help="Also keep the models of this many last saves, in OUT/saves.")] = None,
    eval_every: Annotated[Whole, Option(help="Steps between validations.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one line of JSON.")] = False,
) -> None:
    """Improve a MODEL by reinforcement learning (GSPO). The same command again resumes.

    The maths reward reads a row's answer, final_answer, ground_truth, solution, completion, response, output or last
    assistant turn; write numbers with a decimal point. The code reward reads tests, test, test_list, test_cases,
    unit_tests, test_code or input_output. verl's reward_model.ground_truth may hold either.

    The program is the last fenced block that defines what the tests use, or else the whole response. Its names are in
    the tests' scope, and in the module `solution`. Install pytest for fixtures and marks. HumanEval's check needs an
    entry_point, and MBPP's test_imports and test_setup_code run first. Cases for stdin are [{"input", "output"}] or
    {"inputs", "outputs"}, and ignore spacing within a line. Tests that assert nothing, never run, pass without a
    program, or need another package or thread are refused.

    Validation is greedy, on at most 256 problems, every 25 steps or tenth of the run. The rate warms up over 0.03 of
    the first stage, and decays over 0.3 of the last. A loop that starts from noise takes gradients through 8 loops.

    In log.jsonl, useful is the share of groups that disagreed, clipped that of responses clipped, and replay_error the
    trainer's distance from the sampler. The rewards before and after are both on the last stage's problems.
    """
    settings: dict[str, Any] = {name: value for name, value in locals().items() if name != "as_json"}

    settings["cache_bytes"] = parse_bytes(cache_bytes) if cache_bytes else None
    summary = reinforce(**settings)
    if not summary:  # on all ranks but the first
        return
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    lines = [f"{summary.steps} steps, {summary.responses:,} responses, {summary.tokens:,} tokens"]
    lines += [f"sampled reward {summary.first_reward:.3f} at first, and {summary.last_reward:.3f} at the end"]
    checks = {"before": summary.start_validation_reward, "after": summary.validation_reward}
    lines += [f"validation reward {value:.3f} {when}" for when, value in checks.items() if value is not None]
    write("\n".join([*lines, f"saved in {out}, with log.jsonl and reward.png\n"]), sys.stdout)
