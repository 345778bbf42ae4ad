"""Our own format. The folders in fixtures/formats are never rewritten: every release must open them."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, edited, folder, lively, random_ids

import looplm

IDS = random_ids(1, 9)


@pytest.mark.parametrize(
    "saved", sorted((FIXTURES / "formats").glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_every_format_version_opens(saved):
    want = load_file(saved / "expected.safetensors")
    torch.testing.assert_close(looplm.load(saved)(want["input_ids"]).logits, want["logits"], atol=1e-4, rtol=0)


def test_the_current_version_has_a_fixture_and_a_later_one_is_refused(tmp_path):
    looplm.build("vanilla").save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert list((FIXTURES / "formats").glob(f"v{config['format_version']}/*/config.json"))
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(looplm.LooplmError, match="upgrade looplm"):
        looplm.load(tmp_path)


def test_the_tokenizer_and_generation_settings_go_along(tmp_path):
    looplm.load(folder("trained-ouro"), dtype=None).save(tmp_path)
    chat, options = [{"role": "user", "content": "Hello"}], {"seed": 0, "max_tokens": 20}
    assert looplm.LLM(tmp_path).chat(chat, **options) == looplm.LLM(folder("trained-ouro")).chat(chat, **options)


def test_saving_never_replaces_another_checkpoint(tmp_path):
    copy = edited(tmp_path, "ouro")
    with pytest.raises(looplm.LooplmError, match="another checkpoint"):
        looplm.load(copy).save(copy)
    assert (copy / "model.safetensors").read_bytes() == (folder("ouro") / "model.safetensors").read_bytes()


@pytest.mark.parametrize("design", ["ouro", "plt"])
@pytest.mark.parametrize("writes", range(3))
def test_a_save_that_fails_at_any_point_leaves_a_whole_model(tmp_path, monkeypatch, design, writes):
    old, new, sync, left = lively("ouro"), lively(design, seed=1), os.fsync, iter(range(writes))
    old.save(tmp_path)

    def failing(descriptor):
        if next(left, None) is None:
            raise OSError(28, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    try:
        new.save(tmp_path)
    except looplm.LooplmError:
        new = old
    assert looplm.load(tmp_path)(IDS).logits.equal(new(IDS).logits)
    assert not list(tmp_path.glob(".*partial"))
