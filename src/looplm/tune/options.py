"""The lossy options to measure. One is a dict of arguments to `LLM` and `generate`, so it may combine several."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from looplm.checkpoint.opening import open_source
from looplm.checkpoint.source import ModelSource
from looplm.engine.weights import QUANTIZED_BITS
from looplm.ops.records import LOSSY_CACHES
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError

type Option = Mapping[str, Any]

MAX_OPTIONS = 256
_NAMES = ("quantize", "cache_dtype", "exit_threshold", "halting", "kv")


def usual_options(spec: ModelSpec) -> list[Option]:
    """Those that this design allows, and that could save something. The most useful come first."""
    options = []
    for option in _candidates(spec):
        with suppress(LooplmError):
            spec.with_options(**_rules(option))
            options.append(option)
    return options


def _candidates(spec: ModelSpec) -> Iterator[Option]:
    yield from ({"quantize": name} for name in ("int8", "int4-calibrated", "int4", "int8-calibrated"))
    if any(not mixer.recurrent for mixer in spec.mixers):
        yield from ({"cache_dtype": name} for name in LOSSY_CACHES)
    if spec.loops == 1:
        return
    if spec.halting.can_exit and spec.halting.learned:
        yield from ({"exit_threshold": round(share * spec.halting.default_threshold, 2)} for share in (0.8, 0.5, 0.2))
    elif not spec.halting.can_exit and spec.loops > 2:  # these compare two loops, and can save only a third
        yield from ({"halting": "latent"}, {"halting": "kl"})
    if spec.kv == ModelSpec.model_fields["kv"].default:
        yield from ({"kv": "last-loop"}, {"kv": "shared"})
        if spec.loops >= 4:
            yield {"kv": f"modulo:{spec.loops // 2}"}


def _rules(option: Option) -> dict[str, Any]:
    return {name: option.get(name) for name in ("halting", "kv")}


def check(option: Option, source: ModelSource) -> None:
    """So that a slip shows now, and not after minutes of work."""
    if not isinstance(option, Mapping) or not option or not set(option) <= set(_NAMES):
        raise LooplmError(f"an option sets some of {', '.join(_NAMES)}, not {option!r:.60}")
    for name, known in (("quantize", tuple(QUANTIZED_BITS)), ("cache_dtype", tuple(LOSSY_CACHES))):
        if option.get(name) not in (None, *known):
            raise LooplmError(f"{name} must be {' or '.join(known)}, not {option[name]!r:.40}")
    open_source(source.folder, **_rules(option)).spec.cutoff(option.get("exit_threshold"))


def as_flags(option: Option) -> str:
    """What switches it on in the other commands."""
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in option.items())
