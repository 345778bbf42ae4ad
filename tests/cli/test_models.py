"""`looplm models`, on a Hugging Face cache of its own."""

import json
import shutil

import pytest
from huggingface_hub import constants
from support import folder

import looplm
from looplm.cli import app
from looplm.engine.calibration_file import calibration_file
from looplm.util.files import cache_root

COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def models(capsys):
    def run(*arguments):
        app(["models", *arguments], standalone_mode=False)
        return capsys.readouterr().out

    return run


def downloaded(hub_cache, name):
    repo = hub_cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder("ouro"), repo / "snapshots" / COMMIT)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    return repo


def listed(models):
    return {entry["model"]: entry for entry in map(json.loads, models("list", "--json").splitlines())}


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def test_pull_list_and_remove_a_download(models, hub_cache):
    assert listed(models) == {}
    repo = downloaded(hub_cache, "owner/model")
    forks = [downloaded(hub_cache, f"fork{number}/model") for number in range(3)]  # with the same commit
    assert models("pull", "owner/model", "--quantize", "int8") == f"{repo / 'snapshots' / COMMIT}\n"
    entry = listed(models)["owner/model"]
    assert entry["download_bytes"] == size_of(folder("ouro").iterdir())
    assert [(file["kind"], file["bytes"]) for file in entry["stored"]] == [
        ("int8", size_of(cache_root().glob("*.weights")))
    ]
    assert [line.split()[0] for line in models("list").splitlines()[-2:]] == ["owner/model", "int8"]
    with pytest.raises(looplm.LooplmError, match="did you mean"):
        models("remove", "owner/model", "owner/modle")
    assert repo.exists()
    models("remove", "owner/model")
    assert not repo.exists()
    assert [path for path in cache_root().rglob("*") if path.is_file()] == []
    assert list(listed(models)) == ["fork0/model", "fork1/model", "fork2/model"]
    assert all((fork / "snapshots" / COMMIT / "config.json").exists() for fork in forks)


def test_a_users_folder_and_files_stay(models, tmp_path):
    mine = shutil.copytree(folder("ouro"), tmp_path / "mine")
    looplm.LLM("mine", quantize="int8")
    calibration_file(mine, "weights").write_text("from tune")
    (cache_root() / "my-own-notes.weights").write_text("mine")
    assert {file["kind"] for file in listed(models)[str(mine)]["stored"]} == {"int8", "calibration"}
    models("remove", "mine", "--quantized")
    assert [file["kind"] for file in listed(models)[str(mine)]["stored"]] == ["calibration"]
    models("remove", "./mine/")
    assert listed(models) == {}
    for name in ("mine", ".", "demo"):
        with pytest.raises(looplm.LooplmError, match="never deleted"):
            models("remove", name)
    assert size_of(mine.iterdir()) == size_of(folder("ouro").iterdir())
    assert (cache_root() / "my-own-notes.weights").exists()


@pytest.mark.parametrize("linked", [f"snapshots/{COMMIT}/config.json", f"snapshots/{COMMIT}", "snapshots", "."])
def test_what_a_download_links_to_stays(models, hub_cache, tmp_path, linked):
    link = downloaded(hub_cache, "owner/model") / linked
    mine = tmp_path / "mine"
    mine.mkdir()
    link.symlink_to(link.rename(mine / link.name))
    before = sorted(mine.rglob("*"))
    models("remove", "owner/model")
    assert sorted(mine.rglob("*")) == before
    assert listed(models) == {}


def test_a_file_whose_model_is_not_known_goes_by_its_own_name(models, tmp_path):
    file = calibration_file(tmp_path / "gone", "weights")
    cache_root().mkdir()
    file.write_text("from an earlier release")
    assert list(listed(models)) == [file.name]
    models("remove", file.name)
    assert not file.exists()
