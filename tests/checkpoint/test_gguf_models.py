"""GGUF files as models. llama.cpp runs and quantises the same files, and the gguf library reads and rewrites them."""

import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf_support import BIASES, LINEAR, LLAMA3, QWEN, TEXT, YARN, rewritten, their_logits
from hypothesis import given
from hypothesis import strategies as st
from support import backend, expected, folder, lively, random_ids
from typer.testing import CliRunner

import looplm
from benchmarks.peers.llama_cpp_logits import quantize_file
from looplm import LooplmError
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.translation import read_spec
from looplm.cli import app
from looplm.engine.stored import stored_files
from looplm.export import export
from looplm.llm.inventory import find_model
from looplm.tune.calibration import calibrate
from looplm.tune.predictions import divergences, log_probabilities

pytestmark = pytest.mark.filterwarnings("ignore:this model has no tokenizer")
TRAINED = folder("trained-nanbeige")
QUESTION = [{"role": "user", "content": "Add 12 and 5."}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The trained model as it is stored, in Q8_0 and in Q4_0, and a tiny one with no tokenizer."""
    root = tmp_path_factory.mktemp("gguf")
    for name, quantize in (("BF16", None), ("Q8_0", "int8"), ("Q4_0", "int4")):
        export(TRAINED, "gguf", root / f"model-{name}.gguf", quantize=quantize)
    export(folder("nanbeige"), "gguf", root / "tiny.gguf")
    return root


def engine_logits(llm, ids):
    return log_probabilities(llm, [ids[:1].tolist()], [[*ids[1:].tolist(), 0]], [llm.spec.loops])[0]


@torch.no_grad()
def logits(model, ids):
    return looplm.load(model)(ids[None]).logits[0]


@pytest.mark.parametrize(
    ("design", "changes"),
    [
        ("vanilla", BIASES | {"tied_head": True, "positions": LINEAR}),
        ("vanilla", QWEN | {"positions": {"kind": "rope", "scaling": YARN}}),
        ("nanbeige", {"loops": 3, "positions": {"kind": "rope", "theta": 500, "scaling": LLAMA3}}),
        ("nanbeige", {"carry": "none"}),
    ],
)
def test_it_gives_llama_cpps_logits(llama_cpp, design, changes, tmp_path):
    path = tmp_path / "model.gguf"
    export(lively(design, **changes), "gguf", path)
    (ids,) = random_ids(1, 24)
    torch.testing.assert_close(logits(path, ids), their_logits(llama_cpp, path, ids), atol=1e-4, rtol=1e-4)


def test_an_export_reads_back_as_the_model_that_it_was(files):
    ours, theirs = open_source(files / "model-BF16.gguf"), open_source(TRAINED)
    assert (ours.spec, ours.dtype, ours.stop_ids) == (theirs.spec, theirs.dtype, theirs.stop_ids)
    assert read_spec(files / "model-BF16.gguf") == theirs.spec
    assert all(torch.equal(ours.read(name).float(), value) for name, value in looplm.load(TRAINED).named_parameters())
    first, second = (looplm.LLM(each).chat(QUESTION, max_tokens=16, seed=1) for each in (ours.folder, TRAINED))
    assert (first.text, first.token_ids) == (second.text, second.token_ids)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_q8_0_and_q4_0_keep_their_values_and_their_size(files, kind):
    path = files / f"model-{kind}.gguf"
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    down = stored["blk.1.ffn_down.weight"]
    loaded = looplm.load(path).stages[0].blocks[1].mlp.down.weight
    assert np.array_equal(loaded.detach().numpy(), gguf.dequantize(down.data, down.tensor_type))
    llm = looplm.LLM(path)
    matrices = [each for name, each in stored.items() if len(each.shape) == 2 and name != "token_embd.weight"]
    assert llm.weight_bytes == sum(each.n_bytes for each in matrices)
    ids = expected("trained-nanbeige")["greedy_ids"].flatten()
    assert divergences(logits(path, ids), engine_logits(llm, ids)).mean() < 5e-4  # from rounding the inputs
    assert not stored_files()
    with pytest.raises(LooplmError, match="dtype float32"):
        llm.update(looplm.load(path).get_parameter)
    assert llm.generate([[5]], max_tokens=1)


@pytest.mark.parametrize(("kind", "is_rounded"), [("Q4_K_M", False), ("Q3_K_M", True)])
def test_k_types_add_little_to_the_files_own_error(llama_cpp, files, kind, is_rounded, tmp_path):
    path = quantize_file(files / "model-BF16.gguf", kind, tmp_path / "model.gguf")
    ids = expected("trained-nanbeige")["greedy_ids"].flatten()
    own = logits(path, ids)
    got = engine_logits(looplm.LLM(path), ids)
    assert divergences(own, got).mean() < 0.1 * divergences(logits(TRAINED, ids), own).mean()
    assert len(stored_files()) == is_rounded
    assert torch.equal(engine_logits(looplm.LLM(path), ids), got)
    if is_rounded:
        assert find_model(str(path)).stored == stored_files()


def test_options_choose_another_precision(files):
    path = files / "model-Q8_0.gguf"
    options = [{"quantize": "int4"}, {}, {"quantize": "int8"}, {"dtype": "float32"}]
    small, own, same, exact = (looplm.LLM(path, **each) for each in options)
    assert small.weight_bytes < own.weight_bytes == same.weight_bytes < exact.weight_bytes / 3
    (ids,) = random_ids(1, 12)
    torch.testing.assert_close(engine_logits(exact, ids), logits(path, ids).log_softmax(1), atol=1e-3, rtol=0)


def test_a_gpus_backend_gets_bfloat16(files):
    path = files / "model-Q4_0.gguf"
    llm = looplm.LLM(path, device=backend("reference"))
    assert llm.weight_bytes == looplm.LLM(TRAINED, device=backend("reference")).weight_bytes
    (ids,) = random_ids(1, 12)
    assert divergences(logits(path, ids), engine_logits(llm, ids)).mean() < 1e-3


def test_it_can_be_calibrated_and_fine_tuned(files, tmp_path):
    path = files / "model-Q8_0.gguf"
    calibrate(open_source(path), random_ids(4, 50).tolist(), False, 200, 1)
    (ids,) = random_ids(1, 12)
    plain, calibrated = (engine_logits(looplm.LLM(path, quantize=each), ids) for each in ("int4", "int4-calibrated"))
    assert not torch.equal(plain, calibrated)
    (tmp_path / "text.txt").write_text(TEXT * 20)
    options = ["--steps", "1", "--batch", "1", "--context", "16", "--no-sample", "--no-compile", "--lr", "1e-9"]
    arguments = ["train", str(path), "--data", str(tmp_path / "text.txt"), "--out", str(tmp_path / "run"), *options]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    torch.testing.assert_close(logits(tmp_path / "run", ids), logits(path, ids), atol=1e-3, rtol=0)
    assert open_source(tmp_path / "run").tokenizer.encode_chat(QUESTION) == open_source(path).tokenizer.encode_chat(
        QUESTION
    )


def test_a_run_is_not_saved_beside_the_file_that_it_starts_from(files, tmp_path):
    """The folder would then stand for the run, and the same command could not resume it."""
    shutil.copy(files / "model-Q8_0.gguf", tmp_path)
    result = CliRunner().invoke(
        app, ["train", str(tmp_path), "--data", __file__, "--out", str(tmp_path), "--steps", "1"]
    )
    assert "holds model-Q8_0.gguf" in str(result.exception)


def test_speculation_and_a_gguf_drafter_change_no_token(files):
    path = files / "model-Q8_0.gguf"
    sampled = {"max_tokens": 40, "seed": 3, "temperature": 0.7, "ignore_eos": True}
    plain = looplm.LLM(path, speculate=False).chat(QUESTION, **sampled)
    drafted = looplm.LLM(path, drafter=files / "model-Q4_0.gguf")
    assert drafted.weight_bytes > 1.5 * looplm.LLM(path).weight_bytes
    assert drafted.chat(QUESTION, **sampled).token_ids == plain.token_ids


def test_split_files_open_by_any_part_or_by_their_folder(files, tmp_path):
    rewritten(files / "tiny.gguf", tmp_path / "tiny.gguf", split_max_tensors=12)
    first, second, *_ = sorted(tmp_path.glob("*.gguf"))
    (ids,) = random_ids(1, 8)
    for model in (first, second, tmp_path):
        assert torch.equal(logits(model, ids), logits(files / "tiny.gguf", ids))
    shutil.copy(first, tmp_path / "renamed.gguf")
    with pytest.raises(LooplmError, match="parts, which must keep their names"):
        looplm.load(tmp_path / "renamed.gguf")
    shutil.copy(first, second)
    with pytest.raises(LooplmError, match="not those of one model"):
        looplm.load(first)
    second.unlink()
    with pytest.raises(LooplmError, match=f"{second.name} is missing"):
        looplm.load(first)


def test_a_folder_gives_the_file_with_the_tag_and_any_name_will_do(files, tmp_path):
    assert open_source(f"{files}:q4_0").folder.name == "model-Q4_0.gguf"
    assert open_source(files).folder.name == "model-Q8_0.gguf"
    shutil.copy(files / "tiny.gguf", tmp_path / "sha256-0f3a")
    assert read_spec(tmp_path / "sha256-0f3a") == read_spec(folder("nanbeige"))


def test_q_k_and_v_may_be_one_tensor(llama_cpp, files, tmp_path):
    def fused(tensors):
        parts = [tensors.pop(f"blk.0.attn_{name}.weight") for name in "qkv"]
        return tensors | {"blk.0.attn_qkv.weight": (np.concatenate([data for data, _ in parts]), parts[0][1])}

    path = rewritten(files / "tiny.gguf", tmp_path / "fused.gguf", tensors=fused)
    (ids,) = random_ids(1, 8)
    torch.testing.assert_close(logits(path, ids), their_logits(llama_cpp, path, ids), atol=1e-4, rtol=1e-4)


def test_a_file_that_changes_is_not_mixed_with_its_earlier_self(files, tmp_path):
    source = open_source(shutil.copy(files / "tiny.gguf", tmp_path / "a.gguf"))
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    with pytest.raises(LooplmError, match="was changed"):
        source.read("embedding")


def with_type(kind):
    return lambda tensors: tensors | {"blk.0.ffn_up.weight": (np.zeros((4, 4), np.int8), kind)}


@pytest.mark.parametrize(
    ("changes", "tensors", "cause"),
    [
        ({"general.architecture": "gemma3"}, dict, "unknown architecture 'gemma3'"),
        ({"general.architecture": "clip"}, dict, "images"),
        ({"general.type": "adapter"}, dict, "an adapter"),
        ({"nanbeige.expert_count": 8}, dict, "nanbeige.expert_count = 8"),
        ({"nanbeige.rope.dimension_count": 4}, dict, "rope.dimension_count = 4"),
        ({"nanbeige.rope.scaling.type": "longrope"}, dict, "longrope"),
        ({"nanbeige.block_count": None}, dict, "nanbeige.block_count is missing"),
        ({"nanbeige.block_count": 9}, dict, "missing tensor blk"),
        ({"nanbeige.block_count": 1}, dict, "left-over tensor blk.1"),
        ({"nanbeige.feed_forward_length": 32}, dict, "ffn_gate.weight has shape"),
        ({}, with_type(gguf.GGMLQuantizationType.I8), "ffn_up.weight' has the type I8"),
    ],
)
def test_refusals(files, changes, tensors, cause, tmp_path):
    with pytest.raises(LooplmError, match=cause) as caught:
        looplm.LLM(rewritten(files / "tiny.gguf", tmp_path / "bad.gguf", changes, tensors))
    assert "bad.gguf" in str(caught.value)


def test_a_type_from_the_future_is_named_by_its_number(files, tmp_path):
    data = (files / "tiny.gguf").read_bytes()
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    (tmp_path / "a.gguf").write_bytes(data[:at] + struct.pack("<I", 250) + data[at + 4 :])
    with pytest.raises(LooplmError, match=r"'output_norm\.weight' has the type number 250"):
        read_spec(tmp_path / "a.gguf")


@pytest.mark.filterwarnings("ignore::looplm.util.errors.LooplmWarning")
@given(st.data())
def test_a_damaged_header_gets_one_line_or_is_harmless(files, data):
    whole = bytearray((files / "tiny.gguf").read_bytes())
    path = files / "damaged"
    path.write_bytes(whole[: data.draw(st.integers(4, len(whole) - 33))])
    with pytest.raises(LooplmError, match="truncated"):
        looplm.load(path)
    whole[data.draw(st.integers(0, whole.index(b"blk.1.")))] ^= data.draw(st.sampled_from([1, 16, 128]))
    path.write_bytes(whole)
    try:
        open_source(path)
    except LooplmError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("", "m-q4_k_m-imat.gguf"),
        (":IQ4_XS", "m-IQ4_XS-imatrix.gguf"),
        (":Q8_0", "m-Q8_0.gguf"),
        (":m.gguf", "m.gguf"),
        (":Q4_K", None),
    ],
)
def test_a_tag_takes_the_closest_name(files, tmp_path, tag, name):
    models = ["m-q4_k_m-imat", "m-IQ4_XS-imatrix", "m-Q8_0", "m-Q8_0-imat", "m", "big-m"]
    for stem in (*models, "imatrix", "mmproj-Q8_0", "._m-Q8_0"):
        shutil.copy(files / "tiny.gguf", tmp_path / f"{stem}.gguf")
    if name:
        assert open_source(f"{tmp_path}{tag}").folder.name == name
    else:
        with pytest.raises(LooplmError, match="has no 'Q4_K'"):
            open_source(f"{tmp_path}{tag}")
