"""A save is whole or absent, loses nothing of the user's, and never disturbs a reader."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support import edited, folder, lively, random_ids
from torch import nn
from torch.nn.utils import parametrize

import looplm
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.tensors import Stored
from looplm.util.atomic import creating

IDS = random_ids(1, 9)
NAMED_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def with_files(model, **files):
    model.companions = {f"{name}.json": content for name, content in files.items()}
    return model


def contents(path):
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def is_save_of(path, model):
    loaded = looplm.load(path)
    del loaded.companions["generation_config.json"]
    return loaded.companions == model.companions and loaded(IDS).logits.equal(model(IDS).logits)


def test_the_tokenizer_templates_and_generation_settings_go_along(tmp_path):
    source = edited(tmp_path, "trained-ouro")
    (source / NAMED_TEMPLATE).parent.mkdir()
    (source / NAMED_TEMPLATE).write_text("TOOLS")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    looplm.load(source, dtype=None).save(tmp_path / "saved")
    assert contents(tmp_path / "saved").keys() == contents(source).keys()
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "saved").chat_template["tool_use"] == "TOOLS"
    chat = [{"role": "user", "content": "Hello"}]
    saved, original = (looplm.LLM(path).chat(chat, seed=0, max_tokens=20) for path in (tmp_path / "saved", source))
    assert saved == original


def test_saving_never_replaces_another_checkpoint(tmp_path):
    copy = edited(tmp_path, "ouro")
    before = contents(copy)
    with pytest.raises(looplm.LooplmError, match="another checkpoint"):
        looplm.load(copy).save(copy)
    assert contents(copy) == before


@pytest.mark.parametrize("name", ["tokenizer", "generation_config"])
def test_a_users_file_in_a_new_folder_stops_the_save(tmp_path, name):
    (tmp_path / f"{name}.json").write_bytes(b"mine")
    with pytest.raises(looplm.LooplmError, match=f"overwrite .*{name}"):
        with_files(lively("ouro"), **{name: b"{}"}).save(tmp_path)
    assert contents(tmp_path) == {f"{name}.json": b"mine"}


def test_what_a_user_adds_to_a_save_or_edits_in_it_is_kept(tmp_path):
    with_files(lively("ouro"), tokenizer=b"old", tokenizer_config=b"old").save(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes(b"added")
    (tmp_path / "tokenizer.json").write_bytes(b"edited")
    with pytest.warns(looplm.LooplmWarning, match="kept as tokenizer.json.kept-1"):
        with_files(lively("ouro"), tokenizer=b"new").save(tmp_path)
    small = {name: content for name, content in contents(tmp_path).items() if len(content) < 10}
    assert small == {"chat_template.jinja": b"added", "tokenizer.json": b"new", "tokenizer.json.kept-1": b"edited"}


def test_an_older_releases_save_does_not_say_which_files_are_ours_so_all_are_kept(tmp_path):
    saved = shutil.copytree(folder("formats/v1/ouro"), tmp_path / "saved")
    (saved / "tokenizer.json").write_bytes(b"whose?")
    model = lively("ouro")
    with pytest.warns(looplm.LooplmWarning, match="kept as"):
        model.save(saved)
    assert is_save_of(saved, model)
    assert (saved / "tokenizer.json.kept-1").read_bytes() == b"whose?"


def test_a_crash_at_any_moment_leaves_one_whole_save_and_the_next_save_tidies_up(tmp_path, monkeypatch):
    old = with_files(lively("ouro"), tokenizer=b"old", special_tokens_map=b"old")
    new = with_files(lively("plt", seed=1), tokenizer=b"new")
    new.companions[NAMED_TEMPLATE] = b"new"
    live = tmp_path / "live"
    old.save(live)
    moments = []

    def watched(function):
        def call(*arguments, **options):
            moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        new.save(live)
    saves = ["old" if is_save_of(each, old) else "new" if is_save_of(each, new) else "mixed" for each in moments]
    assert set(saves) == {"old", "new"}
    for moment in moments:
        new.save(moment)
        assert contents(moment) == contents(live)


@pytest.mark.parametrize("failing", ["os.fsync", "looplm.checkpoint.native.write_tensors"])
def test_a_full_disk_leaves_the_earlier_save(tmp_path, monkeypatch, failing):
    with_files(lively("ouro"), tokenizer=b"old").save(tmp_path)
    before = contents(tmp_path)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(failing, full)
    with pytest.raises(looplm.LooplmError, match="No space"):
        with_files(lively("plt"), tokenizer=b"new").save(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_that_a_reader_holds_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    replace = os.replace
    refusals = [PermissionError(13, "in use")]

    def as_on_windows(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", as_on_windows)
    lively("ouro").save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_saves_at_the_same_time_take_turns(tmp_path):
    models = [with_files(lively("ouro", seed), tokenizer=b"%d" % seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.save(tmp_path), models * 3))
    assert any(is_save_of(tmp_path, model) for model in models)


def answer(llm):
    return llm.generate(IDS, max_tokens=4, temperature=0, logprobs=0, seed=0)


def test_a_load_that_a_save_overtakes_starts_again(tmp_path, monkeypatch):
    new = lively("ouro", seed=1)
    read = Stored.read_into
    reads = []

    def overtaken(stored, numbers):
        reads.append(stored)
        if len(reads) == 3:
            new.save(tmp_path)
        read(stored, numbers)

    monkeypatch.setattr(Stored, "read_into", overtaken)
    lively("ouro").save(tmp_path)
    assert is_save_of(tmp_path, new)
    lively("ouro").save(tmp_path)
    reads.clear()
    assert answer(looplm.LLM(tmp_path)) == answer(looplm.LLM(new))


def test_an_open_source_never_gives_a_later_saves_weights(tmp_path):
    lively("ouro").save(tmp_path)
    source = open_source(tmp_path)
    lively("ouro", seed=1).save(tmp_path)
    with pytest.raises(looplm.LooplmError, match="changed while"):
        source.read("embedding")


@pytest.mark.parametrize("large_table", [1, 1 << 30])
def test_a_running_model_does_not_follow_its_file(tmp_path, monkeypatch, large_table):
    monkeypatch.setattr("looplm.engine.weights.LARGE_TABLE_BYTES", large_table)
    weights = edited(tmp_path, "ouro") / "model.safetensors"
    llm = looplm.LLM(weights.parent, prefix_cache=False)
    want = answer(looplm.LLM(looplm.load(folder("ouro"))))
    if Path("/proc/self/maps").exists():
        assert str(weights) not in Path("/proc/self/maps").read_text()
    for content in (bytes(weights.stat().st_size), b""):
        weights.write_bytes(content)
        assert answer(llm) == want


class Doubled(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return 2 * (self.inner(*arguments) if self.inner else arguments[0])


def subclassed(model):
    model.__class__ = type("Mine", (looplm.Model,), {"embed": lambda *_: None})


MLP = "stages.0.blocks.0.mlp"
ALTERATIONS = {
    "is a Doubled": lambda model: model.set_submodule(MLP, Doubled(model.get_submodule(MLP))),
    "forward hook": lambda model: model.get_submodule(MLP).register_forward_hook(lambda *_: None),
    "model has a forward hook": lambda model: model.register_forward_pre_hook(lambda *_: None),
    "Parametrized": lambda model: parametrize.register_parametrization(model.norm, "weight", Doubled()),
    "own forward": lambda model: setattr(model.norm, "forward", lambda x, _: x),
    "own embed": subclassed,
    "another RoPE": lambda model: setattr(model, "spec", model.spec.replace(positions={"kind": "rope", "theta": 50})),
    "eps = 0.5": lambda model: setattr(model.norm, "eps", 0.5),
    "has shape": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight[:9].clone())),
    "tied to another": lambda model: setattr(model.head, "weight", model.embedding),
    "has been added": lambda model: setattr(model.head, "lora_A", nn.Parameter(torch.ones(2))),
    "given a module": lambda model: model.stages[0].blocks.append(model.stages[0].blocks[0]),
    "no values": lambda model: model.to("meta"),
}


@pytest.mark.parametrize("cause", ALTERATIONS)
def test_a_model_that_its_spec_does_not_describe_is_refused(tmp_path, cause):
    model = looplm.build("vanilla", tied_head=False)
    ALTERATIONS[cause](model)
    uses = (
        lambda: model.save(tmp_path / "out"),
        lambda: looplm.LLM(model),
        lambda: looplm.convert.upcycle(model),
        lambda: looplm.export.export(model, "hf", tmp_path / "out"),
    )
    for use in uses:
        with pytest.raises(looplm.LooplmError, match=cause):
            use()
    assert not list(tmp_path.iterdir())


def test_a_wrapper_is_refused_and_a_removed_hook_is_forgotten(tmp_path):
    model = lively("ouro")
    with pytest.raises(looplm.LooplmError, match="Doubled is not a looplm model"):
        looplm.LLM(Doubled(model))
    model.head.register_forward_hook(lambda *_: None).remove()
    model.train().save(tmp_path)
    assert is_save_of(tmp_path, model.eval())


@pytest.mark.parametrize("exists", [True, False])
def test_an_output_folder_appears_whole_or_not_at_all(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(KeyboardInterrupt), creating(out, folder=True) as partial:
        (partial / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == ([out] if exists else [])
    with creating(out, folder=True) as partial:
        lively("ouro").save(partial)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    assert json.loads((out / "config.json").read_text())["model_type"] == "looplm"
    with pytest.raises(looplm.LooplmError, match="exists already"), creating(out, folder=True):
        pass


def test_a_file_that_appears_during_the_work_is_not_overwritten(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(looplm.LooplmError, match="exists already"), creating(out) as partial:
        partial.write_bytes(b"ours")
        out.write_bytes(b"theirs")
    assert contents(tmp_path) == {"out": b"theirs"}
