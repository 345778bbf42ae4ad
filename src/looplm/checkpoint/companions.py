"""The files that go with a model's weights: the tokenizer's, the chat templates and the generation config."""

from looplm.checkpoint.generation import GENERATION_CONFIG
from looplm.text import TOKENIZER_PATTERNS
from looplm.util.atomic import Snapshot
from looplm.util.files import reading

# As patterns, relative to the checkpoint's folder.
COMPANION_FILES = (*TOKENIZER_PATTERNS, GENERATION_CONFIG)


def read_companions(files: Snapshot) -> dict[str, bytes]:
    companions = {}
    for pattern in COMPANION_FILES:
        names = files.glob(pattern) if "*" in pattern else [pattern]
        for name in filter(files.has, names):
            with reading(files.path(name)):
                companions[name] = files.path(name).read_bytes()
    return companions
