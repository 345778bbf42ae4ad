import json
import random
import subprocess
import sys

import pytest
from support import folder

import looplm
from looplm import LooplmError, plan
from looplm.cli import app
from looplm.plan.match import match
from looplm.plan.report import Job
from looplm.spec import PRESETS, design
from looplm.train import Learner
from looplm.train.recipe import read_recipe

RELEASED = folder("released-configs")
NANBEIGE = RELEASED / "Nanbeige4.2-3B"
QWEN3_30B = """
vocab_size = 151936
width = 2048
context = 8192
shape = { core = 48 }
mixers = [{ kind = "attention", heads = 32, kv_heads = 4, head_dim = 128, qk_norm = "head" }]
mlp = { kind = "experts", width = 768, count = 128, top_k = 8 }
"""


@pytest.fixture
def run(capsys):
    def command(*arguments):
        app(["plan", *map(str, arguments)], standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return command


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("Nanbeige4.2-3B", (4_169_800_704, 44, 180_224)),
        ("Ouro-1.4B", (1_434_652_673, 96, 786_432)),
        ("Ouro-2.6B-Thinking", (2_667_974_657, 192, 1_572_864)),
        ("huginn-0125", (3_564_976_800, 132, 132 * 2 * 5280 * 2)),
    ],
)
def test_released_models(run, name, figures):
    found = run(RELEASED / name, "--json")
    assert (found["parameters"], found["block_applications"], found["kv_bytes_per_token"]) == figures
    untied, unlooped = found["untied"], found["unlooped"]
    assert (untied["block_applications"], untied["kv_bytes_per_token"]) == figures[1:]
    assert unlooped["parameters"] == pytest.approx(figures[0], rel=0.02)
    assert untied["decoding_flops_per_token"] == pytest.approx(found["decoding_flops_per_token"], rel=0.04)


def test_kv_rules_and_fitting(run):
    found = run(NANBEIGE, "--context", 262_144, "--memory", "48GiB", "--json")
    sizes = {rule: figures["cache_bytes"] / 2**30 for rule, figures in found["kv_rules"].items()}
    assert sizes == {"per-loop": 44, "shared": 22, "shared-window": pytest.approx(22, abs=0.01), "last-loop": 33}
    assert (found["decoding_fits"], found["unlooped"]["decoding_fits"]) == (False, True)
    assert "44.0 GiB" in run(NANBEIGE / "config.json")

    card = ("--memory", "8GB", "--quantize", "int4", "--json")
    longest = run(NANBEIGE, *card)["longest_context"]
    assert 30_000 < longest < 35_000  # as owners of such cards report
    assert [run(NANBEIGE, "--context", longest + more, *card)["decoding_fits"] for more in (0, 1)] == [True, False]
    assert run(NANBEIGE, "--kv", "shared", "--sequences", 2, *card)["longest_context"] == pytest.approx(longest, abs=16)
    assert run(RELEASED / "huginn-0125", "--kv", "modulo:4", "--json")["kv_bytes_per_token"] == 20 * 2 * 5280 * 2


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_a_table(run, name):
    assert f"{plan.parameters(design(name, size=5)).total:,}" in run(name, "--size", 5)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (None, {}),
        ("size = 1", {}),
        ("size = 1", {"vocab_size": 100}),
        ("size = 1\n[train]\nvocab_size = 300\nloops = 3", {}),
        ("size = 1\n[train]\ntokenizer = 'demo'", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:vocab_size is raised")
def test_it_counts_the_model_that_train_builds(run, tmp_path, recipe, options, monkeypatch):
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    monkeypatch.setattr("looplm.train.trainer.VALIDATION_TOKENS", 1)
    source = "relaxed"
    if recipe:
        source = tmp_path / "a.toml"
        source.write_text(f"preset = 'relaxed'\n{recipe}")
    draw = random.Random(0)
    words = ("".join(draw.choices("abcdefghijklmnop", k=5)) for _ in range(12_000))  # enough for a whole vocabulary
    (tmp_path / "words.txt").write_text(" ".join(words))
    settings = {"data": tmp_path / "words.txt", "out": tmp_path / "run", "steps": 1, "batch": 1, "context": 8}
    looplm.train.train(source, compile=False, sample=False, **settings, **options)
    planned = run(source, *(["--vocab-size", options["vocab_size"]] if options else []), "--json")
    assert planned["parameters"] == sum(value.numel() for value in looplm.load(tmp_path / "run").parameters())


def test_a_recipe_that_starts_from_a_model_plans_that_model(run, tmp_path):
    (tmp_path / "a.toml").write_text("model = 'demo'\r\n[train]\r\nsteps = 3\r\n", "utf-8-sig", newline="")
    assert run(tmp_path / "a.toml", "--json")["parameters"] == run("demo", "--json")["parameters"]


def test_it_never_imports_torch():
    code = "import sys; from looplm.cli import app\n"
    code += f"for more in [{str(NANBEIGE)!r}], ['demo'], ['vanilla', '--match'], *zip({PRESETS}):"
    code += " app(['plan', *more], standalone_mode=False)\n"
    code += "sys.exit(' '.join({'torch', 'numpy', 'numba'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_the_loopie_recipe(run, tmp_path):
    (tmp_path / "reference.toml").write_text(QWEN3_30B)
    found = run(tmp_path / "reference.toml", "--match", "--context", 8192, "--out", tmp_path / "looped.toml", "--json")
    by_shape = {(each["width"], each["blocks"], each["loops"]): each for each in found["candidates"]}
    published, halved, best = by_shape[2304, 27, 2], by_shape[2048, 24, 2], found["best"]
    assert (round(published["compute"], 3), round(published["activation_memory"], 3)) == (1.424, 0.633)
    assert (halved["compute"], halved["activation_memory"], halved["flops"]) == (1, 0.5, 1)
    assert best["micro_batch"] > found["reference"]["micro_batch"]
    assert best["memory"] <= 1
    assert best["step_time"] == pytest.approx(1, abs=0.03)

    recipe = read_recipe(tmp_path / "looped.toml", {"data": "book.txt"})
    spec, (stage,) = recipe.spec(), recipe.stages
    assert (spec.width, spec.blocks, spec.loops, spec.shape.order) == (best["width"], best["blocks"], 2, "sequence")
    assert plan.parameters(spec).total == best["parameters"]
    assert (stage.batch, stage.micro_batch, stage.context, stage.recompute) == (16, best["micro_batch"], 8192, True)
    with pytest.raises(LooplmError, match="exists already"):
        run(tmp_path / "reference.toml", "--match", "--out", tmp_path / "reference.toml")


def test_timings_overrule_the_estimate():
    """On a machine where looping is a quarter cheaper than its FLOPs, the match has a third more of them."""
    reference, job = design("vanilla", size=32), Job(context=256, memory=1, recompute=True)
    found = match(reference, job, 4, timer=lambda spec, _: plan.training_flops(spec, 256) * (1.25 - spec.loops / 4))
    assert found.best.flops == pytest.approx(4 / 3, rel=0.03)


def test_measuring_times_the_trainers_own_step(run, monkeypatch):
    """Under a clock that a step advances by the width of its model."""
    clock, step = [0], Learner.step

    def ticking(learner, *arguments):
        clock[0] += learner.model.spec.width
        return step(learner, *arguments)

    monkeypatch.setattr(Learner, "step", ticking)
    monkeypatch.setattr("looplm.train.step_timer.perf_counter", lambda: clock[0])
    found = run(
        "vanilla", "--size", 2, "--vocab-size", 300, "--match", "--measure", "--context", 8, "--batch", 1, "--json"
    )
    assert found["measured"]
    assert all(each["step_time"] == each["width"] / 128 for each in found["candidates"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ourro", "neither a design nor a folder"),
        ("demo --size 3", "--size is for a design"),
        ("ouro --context 0", "context: Input should be greater than 0"),
        ("ouro --size 2 --context 99999", "more than the model's context of 2048"),
        ("ouro --context 8 --prompt 9", "longer than the context"),
        ("ouro --memory lots", "not a size"),
        ("ouro --memory 1.2.3", "not a size"),
        ("ouro --memory 1,5GB", "not a size"),
        ("ouro --memory 8", "needs a unit"),
        ("ouro --loops 0", "loops"),
        ("ouro --dtype int8", "dtype"),
        ("ouro --kv sharred", "sharred"),
        ("ouro --measure", "--measure needs --match"),
        ("ouro --match", "starts from an unlooped model"),
        ("vanilla --match --loops 3", "--loops does not apply with --match"),
        ("vanilla --match --batch 6 --micro-batch 4", "multiple of the micro-batch"),
        ("vanilla --match --candidate big", "WIDTHxBLOCKS"),
        ("vanilla --match --out design.json", "must end in .toml"),
    ],
)
def test_bad_options_get_one_line(run, arguments, message):
    with pytest.raises(LooplmError, match=message) as raised:
        run(*arguments.split())
    assert "\n" not in str(raised.value)
