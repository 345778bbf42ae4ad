"""A variant's `convert`: what `looplm convert` does to another variant's model, before this one trains it."""

from dataclasses import dataclass
from inspect import signature
from pathlib import Path

from looplm import convert
from looplm.checkpoint import native
from looplm.checkpoint.model import Model
from looplm.spec.recipe_file import Table
from looplm.train.record import RECORD
from looplm.util.atomic import creating
from looplm.util.errors import LooplmError
from looplm.util.files import reading

_METHODS = ("upcycle", "retrofit", "tie", "unroll")


@dataclass(frozen=True)
class Conversion:
    method: str
    options: Table

    def write(self, run: Path, out: Path) -> int:
        """Gives the depth of the result, which takes the run's record along, and so goes on to its next rows."""
        model: Model = getattr(convert, self.method)(str(run), **self.options)
        with reading(run / RECORD):
            record = (run / RECORD).read_bytes()
        with creating(out, folder=True) as partial:
            native.save(model, model.companions | {RECORD: record}, partial)
        return model.spec.loops


def read_conversion(written: Table | str) -> Conversion:
    options = {"method": written} if isinstance(written, str) else dict(written)
    method = options.pop("method", None)
    if method not in _METHODS:
        raise LooplmError(f"the method of convert is one of {', '.join(_METHODS)}, not {method!r:.60}")
    for key in options:
        if key == "model" or key not in signature(getattr(convert, method)).parameters:
            raise LooplmError(f"convert: '{key}' does not apply to {method}")
    return Conversion(method, options)
