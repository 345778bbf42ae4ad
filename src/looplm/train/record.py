"""`training/run.json`: what a run was told, so that the same command resumes it and no other command does."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from torch import nn

from looplm.spec import ModelSpec
from looplm.spec.recipe_file import Table
from looplm.util.atomic import replacing
from looplm.util.errors import LooplmError
from looplm.util.files import read_json

FORMAT_VERSION = 1
TRAINING = "training"  # the folder, inside a run's, of all that resuming needs
RECORD = f"{TRAINING}/run.json"
BOOKMARKS = f"{TRAINING}/streams.json"
_DIFFERENCES_SHOWN = 6
_BEFORE_THEY_WERE_SETTINGS = {
    "schedule": "wsd",
    "decay_to": 0,
    "minutes": None,
    "teacher": None,
}  # of a stage, in 0.2.1


class RowSpan(TypedDict):
    """The rows that one stage reads."""

    data: str  # the fingerprint of the corpus
    sources: list[str] | None  # those of its sources, if they are known
    seed: int  # the run's
    order: int  # the seed that shuffled the rows
    context: int
    first: int
    count: int


class Inherited(TypedDict):
    """The settings that a run took over from the run that it started from."""

    run: Table
    stages: list[Table]


@with_config(ConfigDict(extra="allow"))
class RunRecord(TypedDict):
    """The optional keys were added after 0.2.1."""

    identity: Table  # all that decides the result, by dotted name, such as "stage 1.lr"
    defaults: list[Table]  # for each stage, the settings that the user left open
    inherited: NotRequired[Inherited]
    extra_data: NotRequired[list[Table]]  # each stage's `mix` and `validation`
    rows: NotRequired[list[RowSpan]]  # read by the runs that came before this one
    stage_rows: NotRequired[list[RowSpan]]
    carry_boost: NotRequired[float]
    teacher_flops: NotRequired[dict[int, int]]  # for each token, by the number of the stage
    problems_drawn: NotRequired[dict[str, int]]  # by earlier runs of RL, from each set of problems


def read_record(folder: Path | None) -> RunRecord | None:
    """None if `folder` is not a run's."""
    if folder is None or not os.path.exists(folder / RECORD):
        return None
    path = folder / RECORD
    stored = read_json(path)
    version = stored.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise LooplmError(f"{path} has format {version!r:.40}, and this looplm reads {FORMAT_VERSION}; upgrade")
    damaged = LooplmError(f"{path} is damaged: it does not describe a run")
    try:
        record = TypeAdapter(RunRecord).validate_python(stored)
    except ValidationError:
        raise damaged from None
    if record["identity"].get("stages") != len(record["defaults"]):
        raise damaged
    return record


def encoded_record(record: RunRecord) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2).encode()


def write_record(folder: Path, record: RunRecord) -> None:
    with replacing(folder / RECORD) as file:
        file.write_bytes(encoded_record(record))


def stage_settings(record: RunRecord, number: int) -> Table:
    """What stage `number`, from 1, ran by. Its "data" is a fingerprint."""
    return _nested(f"stage {number}", record["identity"])


def chosen_settings(record: RunRecord, number: int) -> Table:
    """Those of `stage_settings` that were not left to a default."""
    defaults = record["defaults"][number - 1]
    return {key: value for key, value in stage_settings(record, number).items() if key not in defaults}


def has_minutes(record: RunRecord) -> bool:
    """Whether any stage's budget is in minutes."""
    return any(record["identity"].get(f"stage {number}.minutes") for number in range(1, len(record["defaults"]) + 1))


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def flat(name: str, value: Any) -> Table:
    """Nested tables as one, with dotted keys that start with `name`."""
    if not isinstance(value, dict):
        return {name: value}
    return {path: leaf for key, inner in value.items() for path, leaf in flat(f"{name}.{key}", inner).items()}


def _nested(name: str, dotted: Table) -> Table:
    """The inverse of `flat`."""
    root: Table = {}
    for path, leaf in dotted.items():
        if path.startswith(f"{name}."):
            *parents, key = path.removeprefix(f"{name}.").split(".")
            table = root
            for parent in parents:
                table = table.setdefault(parent, {})
            table[key] = leaf
    return root


def refuse_another(old: Table, new: Table, folder: Path, one_stage: bool) -> None:
    """Compares two identities. A setting that only one has is passed over, since releases add settings."""
    old = old | _model_as_written_today(old)
    for number in range(1, old["stages"] + 1):
        old = flat(f"stage {number}", _BEFORE_THEY_WERE_SETTINGS) | old
    keys = sorted(old.keys() & new.keys(), key=lambda key: (_is_model_key(key), key))
    if any(map(_is_model_key, new)):  # a model's optional parts have keys only where they are present
        keys += sorted(filter(_is_model_key, old.keys() ^ new.keys()))
    differences = []
    for key in keys:
        if old.get(key) == new.get(key):
            continue
        name = key.removeprefix("stage 1.") if one_stage else key
        if key.endswith((".data", ".teacher", "starting weights")):  # digests would tell the reader nothing
            differences.append(f"other {name}")
        else:
            differences.append(f"{name} was {old.get(key)!s:.40} and is now {new.get(key)!s:.40}")
    if not differences:
        return
    listed = ", ".join(differences[:_DIFFERENCES_SHOWN])
    if len(differences) > _DIFFERENCES_SHOWN:
        listed += f" and {len(differences) - _DIFFERENCES_SHOWN} more"
    advice = f"choose another --out, and to go on from that model give {folder} as START"
    raise LooplmError(f"{folder} holds a different run ({listed}); {advice}")


def _is_model_key(key: str) -> bool:
    return key.startswith("model.")


def recorded_spec(identity: Table) -> ModelSpec:
    return ModelSpec(**_nested("model", identity))


def _model_as_written_today(identity: Table) -> Table:
    """With the defaults of the fields that the spec has gained since the run began."""
    try:
        return flat("model", recorded_spec(identity).model_dump(mode="json"))
    except LooplmError:  # such as for a user's part that is not loaded; the stored keys then show the difference
        return {}
