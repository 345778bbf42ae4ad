"""What `tune` has seen of each matrix's inputs, in the cache. Calibrated weights are rounded by it."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from looplm.engine.stored import stored_file, storing
from looplm.ops.cpu.rounding import moments_shape
from looplm.util.errors import LooplmError
from looplm.util.files import reading

_VERSION = "1"


def calibration_file(folder: Path, fingerprint: str) -> Path:
    return stored_file("inputs.calibration", str(folder.resolve()), fingerprint)


def write_calibration(path: Path, moments: dict[str, Tensor]) -> None:
    try:
        with storing(path) as partial:
            save_file(moments, partial, {"version": _VERSION})
    except (OSError, SafetensorError) as error:
        raise LooplmError(f"cannot write the calibration to {path.parent}: {error}") from error


def read_moments(path: Path, name: str, inputs: int) -> Tensor | None:
    """None for a matrix whose inputs were not watched."""
    try:
        with reading(path), safe_open(path, "pt", backend="pread") as file:
            version = file.metadata()["version"]
            if version != _VERSION:
                raise ValueError(f"it has format {version}, and this release reads {_VERSION}")
            moments = file.get_tensor(name) if name in set(file.keys()) else None
            if moments is not None and (moments.shape != moments_shape(inputs) or not moments.isfinite().all()):
                raise ValueError("it does not fit the model")
            return moments
    except LooplmError as error:
        raise LooplmError(f"{error}; run `looplm tune` again") from error
