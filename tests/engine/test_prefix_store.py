"""Prefixes on disk: a later LLM gets the same bits from them, and anything wrong with one is a miss."""

import errno
import json
import os
import shutil
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file, save_file
from support import backend, edited, folder, lively, random_ids, with_costs

import looplm
from looplm.cli import app
from looplm.engine.cache import prefix_files

PROMPT = random_ids(100).tolist()
OPTIONS = {"max_tokens": 6, "temperature": 0.7, "seed": 0, "logprobs": 2, "ignore_eos": True}
OURO = folder("ouro")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture(scope="module")
def expected():
    return answer(looplm.LLM(OURO))


def answer(llm, prompt=PROMPT, **options):
    (result,) = llm.generate([prompt], **OPTIONS | options)
    assert llm.engine.cache.bytes_in_use == llm.engine.prefixes.bytes
    return result


def cached(store, model=OURO, prompt=PROMPT, settings=None, **options):
    return answer(looplm.LLM(model, prefix_store=store, **settings or {}), prompt, **options).stats.cached_tokens


def newest_first(store):
    return sorted(store.glob("*.prefix"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("design", "settings", "options"),
    [
        ("ouro", {}, {"exit_threshold": 0.5}),
        ("huginn", {"kv": "last-loop"}, {"contrast": 0.5}),
        ("mor-token", {"kv": "per-loop", "cache_dtype": "residual"}, {}),
        ("plt", {}, {}),
        ("lt2-hybrid", {}, {}),
    ],
)
def test_a_later_llm_gets_the_same_bits(design, settings, options, store, tmp_path):
    model = tmp_path / "model"
    lively(design).save(model)
    cold = looplm.LLM(model, prefix_cache=False, **settings)

    def later(*prompts):
        llm = with_costs(looplm.LLM(model, prefix_store=store, prefill_chunk=24, **settings))
        results = [answer(llm, prompt, **options) for prompt in prompts]
        assert results == [answer(cold, prompt, **options) for prompt in prompts]
        return [result.stats.cached_tokens for result in results]

    assert later(PROMPT) == [0]
    assert later([*PROMPT[:98], 1, 2, 3]) == [96]
    assert later(PROMPT[:40], PROMPT)[1] == 96  # a part from memory, and the rest from the disk
    newest_first(store)[2].write_bytes(b"")
    assert later(PROMPT)[0] < 96
    assert later(PROMPT) == [96]


def test_an_answer_is_stored_for_the_next_turn(store):
    first = answer(with_costs(looplm.LLM(OURO, prefix_store=store)), [1, 2, 3] * 10, max_tokens=40)
    second = [1, 2, 3] * 10 + first.token_ids
    result = answer(looplm.LLM(OURO, prefix_store=store), second)
    assert result.stats.cached_tokens == 64
    assert result == answer(looplm.LLM(OURO), second)


def test_a_prompt_that_attends_both_ways_serves_only_itself_and_no_server(store, tmp_path):
    model = tmp_path / "model"
    lively("nanbeige", size=1, shape={"core": 2}, prefix_lm=True).save(model)
    first, second = (answer(looplm.LLM(model, prefix_store=store)) for _ in range(2))
    assert (second, second.stats.cached_tokens) == (first, 96)
    assert cached(store, model, [*PROMPT[:-1], 1]) == 0
    serving = looplm.LLM(model, prefix_store=store)
    serving.engine.prefixes.block = 32
    assert answer(serving).stats.cached_tokens == 0


def test_a_drafter_and_a_contrast_go_on_from_a_stored_prefix(store):
    model = folder("nanbeige")
    cached(store, model)
    llm = with_costs(looplm.LLM(model, prefix_store=store, drafter=folder("nanbeige-dspark")))
    result = answer(llm, contrast=1)
    assert result.stats.cached_tokens == 96
    assert result == answer(looplm.LLM(model, speculate=False), contrast=1)


def test_on_tensors(store):
    results = [answer(looplm.LLM(OURO, prefix_store=store, device=backend("reference"))) for _ in range(2)]
    assert [result.stats.cached_tokens for result in results] == [0, 96]
    assert results[1].logprobs[-1] == pytest.approx(results[0].logprobs[-1], abs=1e-4)
    assert cached(store) == 0


def test_an_entry_belongs_to_its_weights_and_settings(store, tmp_path):
    model = edited(tmp_path, "ouro")
    assert cached(store, model) == 0
    assert cached(store, model, settings={"threads": 2, "speculate": False}, seed=1) == 96
    for settings in ({"quantize": "int8"}, {"cache_dtype": "int8"}, {"kv": "shared"}):
        assert cached(store, model, settings=settings) == 0
    for options in ({"cache_salt": "mine"}, {"exit_threshold": 0.5}):
        assert cached(store, model, **options) == 0
    assert cached(store, model, [7, *PROMPT[1:]]) == 0

    weights = {name: 2 * value for name, value in load_file(model / "model.safetensors").items()}
    llm = looplm.LLM(model, prefix_store=store)
    save_file(weights, model / "model.safetensors")
    llm.update(looplm.load(model).get_parameter)
    assert answer(llm).stats.cached_tokens == 0
    assert cached(store, model) == 0


@pytest.mark.parametrize("harm", ["flipped", "cut", "swapped", "linked", "folder"])
def test_a_damaged_file_is_a_miss(harm, store, expected):
    cached(store)
    _, second, third = newest_first(store)
    content = bytearray(second.read_bytes())
    second.unlink()
    if harm == "flipped":
        content[len(content) // 2] ^= 1
        second.write_bytes(content)
    elif harm == "cut":
        second.write_bytes(content[:-100])
    elif harm == "swapped":
        shutil.copy(third, second)
    elif harm == "linked":
        second.symlink_to(third)
    else:
        second.mkdir()
    result = answer(looplm.LLM(OURO, prefix_store=store))
    assert (result, result.stats.cached_tokens) == (expected, 32)
    assert cached(store) == (32 if harm == "folder" else 96)


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="Windows gives no owner")
def test_files_are_private_and_anothers_are_a_miss(store, monkeypatch):
    cached(store)
    assert {path.stat().st_mode & 0o077 for path in (store, *store.iterdir())} == {0}
    monkeypatch.setattr(os, "geteuid", lambda: store.stat().st_uid + 1)
    assert cached(store) == 0


def test_the_limit_removes_the_end_of_the_least_recently_used(store):
    other, third = ([start, *PROMPT[1:]] for start in (1, 2))
    cached(store)
    (store / "notes.prefix").write_text("mine")
    limit = int(7.5 * newest_first(store)[-1].stat().st_size)
    settings = {"prefix_store_bytes": limit}
    assert [cached(store, OURO, prompt, settings) for prompt in (other, PROMPT, third)] == [0, 96, 0]
    assert sum(path.stat().st_size for path in store.iterdir()) <= limit
    assert [cached(store, OURO, prompt) for prompt in (PROMPT, third, other)] == [96, 96, 32]
    assert (store / "notes.prefix").read_text() == "mine"


@pytest.mark.parametrize("fault", ["seen ahead", "while writing", "small limit"])
def test_a_full_disk_loses_no_request(fault, store, expected, monkeypatch, caplog):
    llm = looplm.LLM(OURO, prefix_store=store, prefix_store_bytes=1000 if fault == "small limit" else None)
    if fault == "seen ahead":
        monkeypatch.setattr(prefix_files, "spare_disk", lambda _: 0)
    elif fault == "while writing":
        full = Mock(update=Mock(side_effect=[None, OSError(errno.ENOSPC, "No space left on device")] * 2))
        monkeypatch.setattr(prefix_files, "xxh3_128", lambda: full)
    assert [answer(llm), answer(llm)] == [expected, expected]
    assert list(store.iterdir()) == []
    assert caplog.text.count("was not stored") == 1


def test_a_model_starts_and_answers_where_nothing_can_be_written(store):
    resource = pytest.importorskip("resource")
    model = folder("trained-ouro")
    expected = answer(looplm.LLM(model, quantize="int8", store_quantized=False))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))  # leaves room for pytest's own capture
    try:
        with pytest.warns(looplm.LooplmWarning, match="not cached"):
            result = answer(looplm.LLM(model, quantize="int8", prefix_store=store))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result == expected
    assert list(store.iterdir()) == []


def test_commands_share_it(store, capsys):
    words = ["generate", str(OURO), "--ids", " ".join(map(str, PROMPT)), "--max-tokens", "2", "--json"]
    for _ in range(2):
        app([*words, "--prefix-store", str(store), "--prefix-store-bytes", "1GB"], standalone_mode=False)
    results = map(json.loads, capsys.readouterr().out.splitlines())
    assert [result["stats"]["cached_tokens"] for result in results] == [0, 96]


def test_refusals(store, tmp_path):
    (tmp_path / "file").touch()
    for settings, complaint in [
        ({"prefix_store": tmp_path / "file"}, "not a folder"),
        ({"prefix_store": True}, "path of a folder"),
        ({"prefix_store": store, "prefix_cache": False}, "turned off"),
        ({"prefix_store": store, "prefix_store_bytes": 0}, "whole number"),
        ({"prefix_store_bytes": 5}, "only with prefix_store"),
    ]:
        with pytest.raises(looplm.LooplmError, match=complaint):
            looplm.LLM(OURO, **settings)
    with pytest.raises(looplm.LooplmError, match="save the model"):
        looplm.LLM(looplm.load(OURO), prefix_store=store)
