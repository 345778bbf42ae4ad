"""The drafters that models' own authors have published."""

from pathlib import Path

from looplm.cli.output import note
from looplm.cli.settings import Loading
lazy from looplm.checkpoint.folder import OWN_DRAFTER

_BY_MODEL = {"nanbeige4.2-3b": "Nanbeige/Nanbeige4.2-3B-DSpark"}  # without its owner, since a folder has none


def name_official_drafter(model: str, loading: Loading) -> None:
    """Unless the model has a drafter already, or is not to speculate."""
    folder = Path(model).expanduser()
    official = _BY_MODEL.get(folder.name.lower())
    if official and loading.speculate and loading.drafter is None and not (folder / OWN_DRAFTER).is_dir():
        note(f"This model has an official drafter, which changes only the speed. To use it: --drafter {official}")
