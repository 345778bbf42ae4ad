"""The published families, against what their authors' code gives."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, TINY, TRAINED, edited, expected, folder, logprob_table

import looplm
from benchmarks.peers.eager import Eager
from looplm.checkpoint.translation import translate
from looplm.model.block import Block

DEPTHS = [
    (name, int(key.removeprefix("logits_loops_")) if "loops" in key else None, key)
    for name in TINY
    for key in expected(name)
    if key == "logits" or key.startswith("logits_loops_")
]


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::looplm.LooplmWarning")
@pytest.mark.parametrize(("name", "loops", "key"), DEPTHS)
def test_logits_of_the_forward_pass_and_of_the_engine(name, loops, key):
    ids, want = expected(name)["input_ids"], expected(name)[key]
    close(looplm.load(folder(name), initial_state="zeros")(ids, loops=loops).logits, want)
    llm = looplm.LLM(folder(name), initial_state="zeros")
    for result, row in zip(llm.generate(ids, loops=loops, max_tokens=0, prompt_logprobs=256), want, strict=True):
        close(logprob_table(result.prompt_logprobs), row[:-1].log_softmax(-1))


@pytest.mark.parametrize("speculate", [True, False])
@pytest.mark.parametrize("name", TINY + TRAINED)
def test_greedy_tokens(name, speculate):
    ids, new = expected(name)["greedy_ids"].tolist(), 64 if name in TRAINED else 24
    llm = looplm.LLM(folder(name), torch.float32, speculate=speculate, initial_state="zeros")
    (result,) = llm.generate([ids[:-new]], max_tokens=new, temperature=0, ignore_eos=True)
    assert result.token_ids == ids[-new:]
    assert result.loops == [llm.spec.loops] * new


@pytest.mark.parametrize("name", TRAINED)
def test_trained_logits(name):
    close(looplm.load(folder(name))(expected(name)["input_ids"]).logits[:, -8:], expected(name)["logits_last_8"])


def test_a_given_initial_state():
    want = expected("huginn")
    got = looplm.load(folder("huginn"))(want["input_ids"], initial_state=want["initial_state"])
    close(got.logits, want["logits_initial_state"])


def test_one_seed_gives_one_random_state_whatever_shares_the_batch():
    llm, options = looplm.LLM(folder("huginn")), {"max_tokens": 12, "temperature": 0, "logprobs": 0}
    (alone,) = llm.generate([[5, 6, 7]], seed=1, **options)
    assert llm.generate([[9] * 11, [5, 6, 7]], seed=1, **options)[1] == alone
    assert llm.generate([[5, 6, 7]], seed=2, **options)[0].logprobs != alone.logprobs


def test_the_gate_picks_the_authors_loop():
    """Their code picks among loops that have all run, so this applies our rule to a run at full depth."""
    want, model = expected("ouro"), looplm.load(folder("ouro"))
    ids = want["input_ids"]
    masses = torch.cat([state["mass"] for state in model(ids, keep_states=True).states], -1)
    close(masses, 1 - (1 - want["gate_logits"].sigmoid()).cumprod(0).permute(1, 2, 0))
    picked = (masses[..., :-1] < 0.6).sum(-1)
    logits = torch.stack([model(ids, loops=loops).logits for loops in range(1, 5)], 2)
    close(logits.take_along_dim(picked[..., None, None], 2)[:, :, 0], want["logits_threshold_0.6"])
    assert model(ids, exit_threshold=0.6).loops[:, 0].equal(picked[:, 0] + 1)  # a first token has no holes before it


@pytest.mark.parametrize("name", ["nanbeige", "nanbeige-skip-loop-norm", "ouro"])
def test_every_visit_matches_an_independent_implementation(name):
    ids, ours, theirs = expected(name)["input_ids"][:1], [], []

    class Watched(Eager):
        def _norm(self, x, name):
            theirs.extend([x] if name.endswith(".input_layernorm") else [])
            return super()._norm(x, name)

    model = looplm.load(folder(name))
    for block in (module for module in model.modules() if isinstance(module, Block)):
        block.register_forward_pre_hook(lambda _, arguments: ours.append(arguments[0][0]))
    model(ids)
    Watched(folder(name), torch.float32).logits(ids[0].tolist())
    assert len(ours) == 3 * model.spec.loops
    close(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("name", TINY)
def test_fixtures_would_show_a_miswired_norm(name):
    gains = [value for key, value in load_file(folder(name) / "model.safetensors").items() if "norm" in key]
    assert gains
    assert all(gain.std() > 0.01 for gain in gains)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Nanbeige4.2-3B", 4_169_800_704),
        ("Ouro-1.4B", 1_434_652_673),
        ("Ouro-2.6B-Thinking", 2_667_974_657),
        ("huginn-0125", 3_564_976_800),
    ],
)
def test_released_configs_build_on_the_meta_device(name, parameters):
    model = looplm.Model(translate(json.loads((FIXTURES / "released-configs" / name / "config.json").read_text())).spec)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    if name.startswith("Nanbeige"):
        assert model.stages[0].blocks[0].mixer.out.weight.shape == (3072, 48 * 128)


@pytest.mark.parametrize("name", ["nanbeige", "huginn"])
def test_a_model_filled_from_the_meta_device_gives_the_same_logits(name):
    loaded, ids = looplm.load(folder(name)), expected(name)["input_ids"]
    with torch.device("meta"):
        empty = looplm.Model(loaded.spec).eval()
    empty.load_state_dict(loaded.state_dict(), assign=True)
    assert empty(ids).logits.equal(loaded(ids).logits)


def test_tensors_equal_the_files_and_stay_tied_after_a_save(tmp_path):
    looplm.load(folder("huginn")).save(tmp_path)
    model, stored = looplm.load(tmp_path), load_file(folder("huginn") / "model.safetensors")
    assert model.head.weight is model.embedding
    assert model.embedding.equal(stored["transformer.wte.weight"])
    assert model.stages[1].blocks[3].mlp.up.weight.equal(stored["transformer.core_block.3.mlp.fc.weight"])


def test_shards(tmp_path):
    tensors = load_file(folder("ouro") / "model.safetensors")
    shard_of = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: value for name, value in tensors.items() if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    shutil.copy(folder("ouro") / "config.json", tmp_path)
    close(looplm.load(tmp_path)(expected("ouro")["input_ids"]).logits, expected("ouro")["logits"])
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(looplm.LooplmError, match=r"model-1\.safetensors"):
        looplm.load(tmp_path)


def test_a_config_as_windows_saves_it(tmp_path):
    config = edited(tmp_path, "ouro") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert looplm.load(config.parent).spec == looplm.load(folder("ouro")).spec


def test_loading_needs_no_transformers_and_runs_no_file_of_the_folder(tmp_path):
    copy = edited(tmp_path, "trained-ouro")
    for name in ("modeling_ouro.py", "configuration_ouro.py", "__init__.py"):
        (copy / name).write_text("raise SystemExit('code from the checkpoint ran')")
    program = f"""
import sys
sys.modules["transformers"] = None
import looplm
looplm.load({str(copy)!r})
print(len(looplm.LLM({str(copy)!r}).chat([dict(role="user", content="Hi")], max_tokens=3, ignore_eos=True).token_ids))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "3\n"
