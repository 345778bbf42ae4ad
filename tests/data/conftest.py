import json

import pytest
from support import folder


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
