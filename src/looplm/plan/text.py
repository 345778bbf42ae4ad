"""A plan as tables for the terminal, and a design as a file."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import ByteSize
from rich.console import Group

from looplm.plan.match import Candidate, Match
from looplm.spec import ModelSpec
from looplm.util.tables import table


def report_tables(name: str, plan: dict[str, Any]) -> list[Group | str]:
    context = f"{plan['context']:,}"
    full = f"{plan['full_context']:,}"
    memory = _bytes(plan["memory"])
    caches = {"kv_bytes_per_token": "per token", "cache_bytes": f"at {context} tokens"}
    if full != context:
        caches["full_context_cache_bytes"] = f"at {full} tokens"
    cache = f"Cache ({plan['cache_dtype']})" if plan["cache_dtype"] else "Cache"
    whole = "{:,}".format
    recomputing = ", recomputing" if plan["recompute"] else ""
    weights = plan["quantize"] or plan["dtype"]
    if plan["expert_bits"] and weights != "int4":
        weights += ", experts as stored (CPU only)"
    lines: dict[str, tuple[str, Callable[[Any], str]]] = {
        "parameters": ("Parameters", whole),
        "non_embedding_parameters": ("  without embeddings and head", whole),
        "active_parameters": ("  active for a token", whole),
        "block_applications": ("Block applications per token", whole),
        "decoding_flops_per_token": ("FLOPs per token, decoding", _flops),
        "training_flops_per_token": ("FLOPs per token, training", _flops),
        **{key: (f"{cache} {label}", _bytes) for key, label in caches.items()},
        "decoding_bytes": (f"Memory to decode {plan['sequences']} x {context}", _bytes),
        "weight_bytes": (f"  weights in {weights}", _bytes),
        "decoding_fits": (f"  fits in {memory}", _yes_or_no),
        "longest_context": ("  longest context that fits", whole),
        "training_bytes": (f"Memory to train on {plan['micro_batch']} x {context}", _bytes),
        "activation_bytes": (f"  activations{recomputing}", _bytes),
        "training_fits": (f"  fits in {memory}", _yes_or_no),
    }
    repeats = plan["block_applications"] > plan["unlooped"]["block_applications"]
    models = {f"{plan['loops']} loops" if plan["loops"] > 1 else "1 loop": plan}
    if repeats:
        models |= {"unlooped": plan["unlooped"], "untied": plan["untied"]}
    rows = [[label, *(show(each[key]) for each in models.values())] for key, (label, show) in lines.items()]
    main = table(f"{name}, in {plan['dtype']}, at a context of {context}", ["", *models], rows)
    if plan["loops"] == 1 or plan["in_place"]:
        return [main]
    rules = [
        [rule, *(_bytes(figures[key]) for key in caches), "as it is" if rule == plan["kv"] else _cost(rule, plan["kv"])]
        for rule, figures in plan["kv_rules"].items()
    ]
    notes = "unlooped: the same blocks, run once. untied: a block of its own for each application."
    if "last-loop" in plan["kv_rules"]:
        notes += f"\nlast-loop saves only on generated tokens; {plan['prompt']:,} of the {context} count as prompt."
    return [main, table("Cache under each KV rule", ["rule", *caches.values(), ""], rules), notes]


def _cost(rule: str, own: str) -> str:
    if rule == "per-loop" and own == "active":
        return "at full depth"
    if rule == "per-loop" and own == "shared-last":
        return "exact"
    if own == "shared-last-window" and rule == "per-loop":
        return "as for a prompt"
    shares_first = ("shared", "shared-window")
    return "needs training" if rule in ("per-loop", *shares_first) or own in shares_first else "lossy"


def match_tables(found: Match, measured: bool) -> list[Group | str]:
    def row(candidate: Candidate) -> list[str]:
        spec = candidate.spec
        return [
            f"{'*' if candidate is found.best else ' '} {spec.width}, {spec.blocks}, {spec.loops}",
            f"{candidate.parameters / 1e6:,.1f}M",
            f"{candidate.compute:.3f}x",
            f"{candidate.activation_memory:.3f}x",
            f"{candidate.flops:.2f}x",
            str(candidate.micro_batch),
            f"{candidate.memory:.2f}x",
            f"{candidate.step_time:.2f}x",
        ]

    columns = ["width,\nblocks, loops", "weights", "compute", "activ.\nmemory", "FLOPs", "micro\nbatch", "all\nmemory"]
    title = f"Looped models beside the reference, with {'measured' if measured else 'estimated'} step times"
    notes = "* is the match. compute is blocks x loops x width², and activation memory blocks x width."
    if abs(found.best.step_time - 1) > 0.1:
        notes += "\nNo candidate is within 10% of the reference's time; a deeper reference allows finer steps."
    if not measured:
        notes += "\nThe estimate is for a CPU; --measure times real steps on this machine."
    return [table(title, [*columns, "step\ntime"], map(row, [found.reference, *found.candidates])), notes]


def match_json(found: Match, measured: bool) -> dict[str, Any]:
    def entry(candidate: Candidate) -> dict[str, Any]:
        figures = dict(vars(candidate))
        spec = figures.pop("spec")
        return {"width": spec.width, "blocks": spec.blocks, "loops": spec.loops} | figures

    rest = {"best": entry(found.best), "candidates": [entry(candidate) for candidate in found.candidates]}
    return {"measured": measured, "reference": entry(found.reference)} | rest


def design_file(spec: ModelSpec, settings: dict[str, Any]) -> str:
    """TOML that `looplm.build` reads as `spec`, and `looplm train` as a recipe with these settings."""
    return f"{_table(spec.model_dump(mode='json', exclude_none=True))}\n[train]\n{_table(settings)}"


def _table(fields: dict[str, Any]) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in fields.items())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _yes_or_no(value: bool) -> str:
    return "yes" if value else "no"


def _bytes(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def _flops(count: int) -> str:
    power = min(4, max(0, (len(str(count)) - 1) // 3))
    return f"{count / 1000**power:,.1f} {' kMGT'[power]}".strip()
