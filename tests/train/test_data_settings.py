"""Runs on a stream, and with another chat template."""

import json

import pytest
import transformers
from streams import SHARDS, serving, shrink_blocks, write_shards
from support import folder

from looplm import LooplmError
from looplm.text import Tokenizer
from looplm.train.chat_template import read_template, with_template
from looplm.train.record import read_record
from looplm.util.errors import LooplmWarning

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def weights(out):
    return (out / "model.safetensors").read_bytes()


def test_a_stream_that_breaks_loses_no_step(run, tmp_path, monkeypatch):
    shrink_blocks(monkeypatch)
    monkeypatch.setattr("datasets.config.STREAMING_READ_MAX_RETRIES", 1)
    monkeypatch.setattr("datasets.config.STREAMING_READ_RETRY_INTERVAL", 0)
    with serving(write_shards(tmp_path / "shards")) as server:
        settings = {"data": server.source, "steps": 12, "batch": 8, "context": 64, "loops": 1}
        settings["tokenizer"] = str(folder("trained-ouro"))
        whole = run(out="whole", **settings)
        late = next(path for path in reversed(dict.fromkeys(server.fetched)))
        assert len(set(server.fetched)) == SHARDS

        server.broken.add(late)
        with pytest.raises(LooplmError, match=r"the stream broke: .*; step \d+ is saved, and the same command resumes"):
            run(**settings)
        done = len((tmp_path / "run" / "log.jsonl").read_text().splitlines())
        assert (tmp_path / "run" / "training" / f"step-{done}").is_dir()
        assert json.loads((tmp_path / "run" / "training" / "streams.json").read_text())["streams"]
        server.broken.clear()
        assert weights(run(**settings)) == weights(whole)


def test_an_extension_goes_on_in_the_stream(run, tmp_path, monkeypatch):
    shrink_blocks(monkeypatch)
    data = f"{write_shards(tmp_path / 'shards')}:streaming=true"
    first = run(data=data, steps=2)
    (rows,) = read_record(run(first, "more", data=data, steps=1))["stage_rows"]
    assert (rows["first"], rows["order"]) == (8, 0)
    (rows,) = read_record(run(first, "shorter", data=data, steps=1, context=16))["stage_rows"]
    assert rows["first"] == 0
    assert rows["order"] != 0


def test_a_template_is_trained_with_and_saved(run, chats, tmp_path):
    (tmp_path / "a.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    out = run(data=chats, context=64, steps=1, chat_template=str(tmp_path / "a.jinja"))
    messages = [{"role": "user", "content": "Who is 3?"}]
    ids = Tokenizer.from_folder(out).encode_chat(messages)
    oracle = transformers.AutoTokenizer.from_pretrained(out, config=transformers.PreTrainedConfig())
    assert ids == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert oracle.convert_ids_to_tokens([ids[0], *ids[-2:]]) == ["<|user|>", "<|end|>", "<|assistant|>"]
    assert ids[-2] in json.loads((out / "generation_config.json").read_text())["eos_token_id"]
    assert read_template(str(out)) == TEMPLATE
    with pytest.raises(LooplmError, match="other data"):
        run(data=chats, context=64, steps=1, chat_template="chatml")


def test_a_template_that_cannot_serve_is_named():
    companions = {"tokenizer.json": (folder("trained-ouro") / "tokenizer.json").read_bytes()}
    with pytest.warns(LooplmWarning, match=r"no token for the chat template's <\|user\|>"):
        with_template(companions, TEMPLATE)
    with pytest.raises(LooplmError, match=r"--chat-template: .* syntax error"):
        with_template(companions, "{% for %}")
    with pytest.raises(LooplmError, match="does not write the content"):
        with_template(companions, "{{ prompt }}")
    with pytest.raises(LooplmError, match=r"cannot read .*absent\.jinja"):
        read_template("absent.jinja")
