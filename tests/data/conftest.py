import json

import pytest
from support import folder

from looplm.data import NO_LOSS, open_data
from looplm.text import Tokenizer


@pytest.fixture(scope="session")
def companions():
    names = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
    return {name: (folder("trained-ouro") / name).read_bytes() for name in names}


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of records as JSON Lines."""

    def written(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return written


@pytest.fixture(scope="session")
def runs():
    """The runs in an epoch of a packed split: their tokens, and those that are learned."""

    def found(split):
        pairs = []
        for ids, targets, positions, real in zip(*split.rows(0, split.size or 8), strict=True):
            starts = (positions[real] == 0).nonzero().flatten().tolist()[1:]
            for own, wanted in zip(ids[real].tensor_split(starts), targets[real].tensor_split(starts), strict=True):
                pairs.append(([*own.tolist(), int(wanted[-1])], wanted[wanted != NO_LOSS].tolist()))
        return pairs

    return found


@pytest.fixture
def learned(write, companions, runs):
    """The text of each example that some records give, and the text of it that is learned."""

    def found(records, template=None, name="a.jsonl"):
        own = companions | ({"chat_template.jinja": template.encode()} if template else {})
        decode = Tokenizer.from_files(own).decode
        pairs = runs(open_data(write(name, records), own, 512).train)
        return sorted(tuple(decode(ids).replace("<|im_end|>", "|") for ids in pair) for pair in pairs)

    return found
