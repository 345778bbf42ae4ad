"""What a sweep of depths costs, and the harness back end beside the harness's own Hugging Face one."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from time import perf_counter

import torch
lazy from lm_eval import simple_evaluate
lazy from lm_eval.models.huggingface import HFLM
lazy from lm_eval.tasks import TaskManager
lazy from transformers import PreTrainedTokenizerFast

from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm.evaluate import Loss, Setting, grid, sweep
lazy from looplm.evaluate.harness_model import HarnessModel


def depths(args: argparse.Namespace) -> None:
    def in_python(model: str, loops: list[int], quantize: str | None = None) -> float:
        start = perf_counter()
        list(sweep(Loss(args.data, limit=args.limit), grid(model, loops=loops, quantize=quantize), generated_tokens=0))
        return perf_counter() - start

    def as_command(model: str, loops: list[int]) -> float:
        words = ["eval", model, "--data", args.data, "--limit", str(args.limit), "--loops", ",".join(map(str, loops))]
        start = perf_counter()
        subprocess.run([sys.executable, "-m", "looplm", *words], check=True, capture_output=True)
        return perf_counter() - start

    rows = []
    for model in args.models:
        list(sweep(Loss(args.data, limit=1), grid(model, quantize=[None, "int8"]), generated_tokens=0))  # fills caches
        for name, run in [
            ("looplm eval", as_command),
            ("sweep()", in_python),
            ("sweep(), int8", partial(in_python, quantize="int8")),
        ]:
            rounds = [(run(model, [4]), run(model, [1, 2, 3, 4])) for _ in range(args.rounds)]
            alone = with_spread((deepest for deepest, _ in rounds), " s")
            rows.append([Path(model).name, name, alone, with_spread(every / deepest for deepest, every in rounds)])
    print(table(["Model", "Through", "4 loops", "1 to 4 loops, over that"], rows))


def write_tasks(gsm8k: Path, folder: Path) -> dict[str, str]:
    """The harness's own gsm8k on local files, and a task of each other kind made from the same problems."""
    data_files = {split: str(gsm8k.resolve() / f"{split}.jsonl") for split in ("train", "test")}
    local = {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": data_files},
        "test_split": "test",
    }
    number = "answer.split('#### ')[1].replace(',', '') | int"
    tasks = {
        "generation": {"include": str(files("lm_eval.tasks") / "gsm8k/gsm8k.yaml")},
        "log-likelihood": {
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": f"{{% set n = {number} %}}{{{{ [n, n + 1, 2 * n, n - 2] | map('string') | list }}}}",
            "doc_to_target": 0,
        },
        "rolling": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{question}}\n{{answer}}",
        },
    }
    for kind, config in tasks.items():
        (folder / f"{kind}.yaml").write_text(json.dumps(config | local | {"task": kind}))
    return {kind: str(folder / f"{kind}.yaml") for kind in tasks}


def harness_turn(model: str, dtype: str, batch_size: int | None, tasks: dict[str, tuple[str, int]]) -> dict:
    """Without a batch size it is looplm's turn. Only the back end's own calls are timed."""
    if batch_size:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)  # as tokenizer.json has it
        backend = HFLM(model, tokenizer=tokenizer, dtype=dtype, device="cpu", batch_size=batch_size)
        backend.model(torch.zeros(1, 8, dtype=torch.long))
    else:
        backend = HarnessModel(Setting(model, dtype).open())
    methods = {"generation": "generate_until", "log-likelihood": "loglikelihood", "rolling": "loglikelihood_rolling"}
    figures = {}

    def timed(kind: str, method: Callable[[list], list], requests: list) -> list:
        start = perf_counter()
        answers = method(requests)
        figures[kind] = {"seconds": perf_counter() - start, "answers": answers}
        return answers

    for kind, (task, limit) in tasks.items():
        setattr(backend, methods[kind], partial(timed, kind, getattr(backend, methods[kind])))
        output = simple_evaluate(backend, tasks=[task], limit=limit, task_manager=TaskManager(include_defaults=False))
        scores = output["results"][kind]
        figures[kind]["scores"] = {key: scores[key] for key in scores if "," in key and "stderr" not in key}
    return figures


def agreement(kind: str, ours: list, theirs: list) -> str:
    if kind == "generation":
        return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} texts equal"
    gaps = (torch.tensor(ours) - torch.tensor(theirs)).view(len(ours), -1)[:, 0].abs()
    return f"log-likelihoods within {float(gaps.max()):.2g}"


def harness(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = write_tasks(args.gsm8k, Path(folder))
        limits = {"generation": args.generate, "log-likelihood": args.score, "rolling": args.score}
        tasks = {kind: (paths[kind], limit) for kind, limit in limits.items() if limit}
        sizes = [None, *args.batch_sizes]
        rounds = [
            [in_own_process(harness_turn, args.model, args.dtype, size, tasks) for size in sizes]
            for _ in range(args.rounds)
        ]
    rows = []
    for kind in tasks:
        best = min(range(1, len(sizes)), key=lambda index: sum(turns[index][kind]["seconds"] for turns in rounds))
        ours = rounds[0][0][kind]
        theirs = rounds[0][best][kind]
        seconds = ", ".join(
            f"{size or 'looplm'}: {turn[kind]['seconds']:.1f}" for size, turn in zip(sizes, rounds[0], strict=True)
        )
        speed = with_spread(turns[best][kind]["seconds"] / turns[0][kind]["seconds"] for turns in rounds)
        scores = ", ".join(f"{key} {value:.5g} / {theirs['scores'][key]:.5g}" for key, value in ours["scores"].items())
        rows.append([kind, seconds, speed, agreement(kind, ours["answers"], theirs["answers"]), scores])
    print(table(["Requests", "Seconds, by batch size", "Speed-up", "Agreement", "Scores, looplm / hf"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    depths_parser = commands.add_parser("depths")
    harness_parser = commands.add_parser("harness")
    depths_parser.add_argument("models", nargs="+")
    depths_parser.add_argument("--data", required=True)
    depths_parser.add_argument("--limit", type=int, default=20, help="windows of text")
    harness_parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    harness_parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    harness_parser.add_argument("--dtype", default="float32")
    harness_parser.add_argument("--generate", type=int, default=16, help="problems to answer")
    harness_parser.add_argument("--score", type=int, default=32, help="problems to score")
    harness_parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 4, 16], help="for the peer, whose best counts"
    )
    for command, function in [(depths_parser, depths), (harness_parser, harness)]:
        command.add_argument("--rounds", type=int, default=3)
        command.set_defaults(run=function)
    args = parser.parse_args()
    print(f"{processor()}, {torch.get_num_threads()} threads, {args.rounds} rounds.\n")
    args.run(args)
