"""Parts that a user adds in their own file: they plan, train, save, load and run, and mistakes get one line."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
from support import random_ids, with_costs

import looplm
from looplm import parts, testing
from looplm.cli import app
from looplm.spec import design
from looplm.spec.importing import VARIABLE, import_file
from looplm.train import Learner

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
EVERY_PART = EXAMPLES / "every_part.toml"
import_file(EXAMPLES / "damped.py")
import_file(EXAMPLES / "every_part.py")


def guessing(model, **options):
    return with_costs(looplm.LLM(model, **options))


def test_the_manuals_example_is_the_file_and_follows_its_formula():
    code = (EXAMPLES / "damped.py").read_text("utf-8").partition('"""\n\n')[2]
    assert code in (ROOT / "docs/designs.md").read_text("utf-8")
    damped = looplm.build("vanilla", size=1, carry={"kind": "damped", "steps": 5})
    ids = random_ids(1, 6)
    whole, part = (
        model(ids, keep_states=True).states[0]["hidden"] for model in (looplm.build("vanilla", size=1), damped)
    )
    torch.testing.assert_close(part, 0.8 * damped.embedding[ids] + 0.2 * whole)


def test_one_part_of_each_kind_obeys_the_identities():
    halting = {"kind": "confidence", "threshold": 0.55}
    model = testing.lively(EVERY_PART, halting=halting, conditioning="lora")
    assert model(random_ids(1, 40)).loops.unique().numel() > 1
    testing.check(EVERY_PART, {"kind": "calibrated", "strength": 1}, halting=halting, conditioning="lora")
    testing.no_policy_changes_a_bit(model, guessing)


def test_they_train_resume_and_run(tmp_path, monkeypatch):
    (tmp_path / "book.txt").write_text((ROOT / "LICENSE").read_text()[:3000])
    settings = {"data": tmp_path / "book.txt", "out": tmp_path / "run", "batch": 1, "context": 16, "compile": False}
    step = Learner.step
    steps = []

    def failing_once(learner, *arguments):
        steps.append(learner)
        if len(steps) == 3:
            raise MemoryError
        return step(learner, *arguments)

    monkeypatch.setattr(Learner, "step", failing_once)
    with pytest.raises((MemoryError, looplm.LooplmError), match=r"^$|memory"):
        looplm.train.train(EVERY_PART, steps=3, save_every=2, **settings)
    looplm.train.train(EVERY_PART, steps=3, save_every=2, **settings)
    assert len(steps) == 4  # it went on from the second
    trained = looplm.load(tmp_path / "run")
    assert (trained.stages[0].carry.keep != 0.5).all()
    assert 'strength": 0.2' in "".join(file.read_text() for file in (tmp_path / "run").rglob("run.json"))
    assert looplm.inspect.trace(trained, "The licence").kl.shape[1] == 3
    (result,) = looplm.LLM(tmp_path / "run", quantize="int8").generate(["The"], max_tokens=2, ignore_eos=True)
    assert result.loops == [3, 3]


def test_the_manuals_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    Path("book.txt").write_text((ROOT / "LICENSE").read_text()[:3000])
    (block,) = re.findall(r"```console\n(.*?)```", (ROOT / "docs/designs.md").read_text("utf-8"), re.S)
    shorter = [["--steps", "1", "--batch", "1", "--no-sample"], ["--max-tokens", "2"]]
    for line, options in zip(block.splitlines(), shorter, strict=True):
        words = [str(ROOT / word) if word.startswith("examples") else word for word in shlex.split(line)[1:]]
        assert not app(words + options, standalone_mode=False)


def test_a_saved_model_names_its_part_and_imports_nothing(tmp_path):
    """A file with the part's name lies in the model's folder, which is also the working one."""
    looplm.build("ouro", size=1, carry="damped").save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["spec"]["carry"] == {"kind": "damped", "steps": 4}
    (tmp_path / "damped.py").write_text("raise SystemExit('imported')")

    def plan(*options):
        command = [sys.executable, "-m", "looplm", *options, "plan", ".", "--json"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    refused = plan()
    assert refused.returncode == 1
    assert refused.stderr.count("\n") == 1
    assert "there is no carry 'damped'" in refused.stderr and "--import FILE.py" in refused.stderr
    assert json.loads(plan("--import", EXAMPLES / "damped.py").stdout)["block_applications"] == 4


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [("a.txt", "", "no such Python file"), ("a.py", "\n1 / 0", "line 2: ZeroDivisionError"), ("a.py", "def", "line 1")],
)
def test_a_file_that_cannot_be_imported_gets_one_line(tmp_path, name, code, cause):
    (tmp_path / name).write_text(code)
    with pytest.raises(looplm.LooplmError, match=cause):
        import_file(tmp_path / name)


def test_a_file_runs_once_and_does_not_hide_a_module_of_its_name(tmp_path, capsys):
    (tmp_path / "json.py").write_text("print('ran')\r\n", "utf-8-sig")
    import_file(tmp_path / "json.py")
    import_file(tmp_path / "json.py")
    assert capsys.readouterr().out == "ran\n"
    assert sys.modules["json"] is json


def test_the_environment_can_name_the_file(tmp_path, monkeypatch):
    code = (EXAMPLES / "damped.py").read_text("utf-8").replace('"damped"', '"listed"')
    (tmp_path / "listed.py").write_text(code)
    with pytest.raises(looplm.LooplmError, match="no carry 'listed'"):
        design("ouro", carry="listed")
    monkeypatch.setenv(VARIABLE, str(tmp_path / "listed.py"))
    assert design("ouro", carry="listed").carry.steps == 4


def test_a_kind_names_one_class():
    class Nameless(looplm.spec.axes.Dense):
        pass

    with pytest.raises(looplm.LooplmError, match="needs a kind of its own"):
        design("ouro", mlp=Nameless(width=8))
    with pytest.raises(looplm.LooplmError, match="carry 'norm' is already"):

        class Impostor(parts.Carry):
            kind: Literal["norm"] = "norm"


class Faulty(parts.Carry):
    kind: Literal["faulty"] = "faulty"
    fault: str

    def build(self, spec):
        return FaultyModule(self.fault)


class FaultyModule(parts.CarryModule):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "torch layer":
            self.layer = torch.nn.Linear(2, 2)
        if fault == "undeclared":
            self.gain = torch.nn.Parameter(torch.ones(2))

    def update(self, state, hidden, rows):
        match self.fault:
            case "function":
                hidden = torch.tanh(hidden)
            case "method":
                hidden = hidden.clamp(-1, 1)
            case "loop as a number":
                hidden = hidden / (int(rows.loop) + 1)
            case "branch":
                hidden = hidden if rows.ops.total(hidden) >= 0.0 else state["hidden"]
            case "new entry":
                return {"hidden": hidden, "extra": hidden}
            case "previous":
                hidden = rows.memory.previous(hidden)
            case "second attention":
                hidden = rows.attend(hidden, hidden, hidden)
            case "later tokens":
                hidden = hidden + hidden.mean(1, keepdim=True)
        return {"hidden": hidden}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("function", r"cannot record `hidden = torch.tanh\(hidden\)` \(.*test_own_parts.py, line \d+\)"),
        ("method", "cannot record `hidden = hidden.clamp"),
        ("loop as a number", r"cannot record .*int\(rows.loop\)"),
        ("branch", "cannot record `hidden = hidden if"),
        ("new entry", "'extra' of the state, which `begin` did not make"),
        ("previous", "from_previous_position"),
        ("second attention", "must call rows.attend or rows.recur once"),
        ("torch layer", "carry.layer.weight belongs to a Linear, not a Part"),
        ("undeclared", "carry.gain has no initializer"),
    ],
)
def test_a_mistake_gets_one_line(fault, message):
    with pytest.raises(looplm.LooplmError, match=message) as raised:
        looplm.LLM(looplm.build("ouro", size=1, carry=Faulty(fault=fault)))
    assert "\n" not in str(raised.value)


class Miscounted(looplm.spec.axes.Dense):
    kind: Literal["miscounted"] = "miscounted"

    def parameters(self, site):
        return parts.Count(matrices=1)


@pytest.mark.parametrize(
    ("changes", "identity"),
    [
        ({"carry": Faulty(fault="later tokens")}, "no_logit_depends_on_later_tokens"),
        ({"mlp": Miscounted(width=8)}, "the_plan_counts"),
    ],
)
def test_the_identities_catch_a_wrong_part(changes, identity):
    with pytest.raises(AssertionError, match=identity):
        testing.check("ouro", size=1, **changes)


class Recurrent(parts.Mixer):
    kind: Literal["recurrent"] = "recurrent"
    claimed_heads: int = 2

    def cache(self):
        return parts.RecurrentState(heads=self.claimed_heads, head_dim=16, taps=2)

    def build(self, site):
        return RecurrentModule(site)


class RecurrentModule(parts.Part):
    def __init__(self, site):
        super().__init__()
        self.inputs = site.linear(site.width, 3 * 32 + 2)
        self.taps = self.declare("taps", (2, 3 * 32), parts.normal(0.7))
        self.out = site.linear(32, site.width)

    def forward(self, x, rows):
        qkv, scores = parts.split(self.inputs(x, rows), 3 * 32)
        strength = rows.ops.apply("sigmoid", scores)
        return self.out(rows.recur(qkv, self.taps, strength, -0.1 * strength), rows)


class Sure(parts.LogitHalting):
    kind: Literal["sure"] = "sure"

    def logit_rule(self):
        return lambda logits, memo, cutoff: (1 - logits.softmax(-1).amax(-1) < cutoff, logits[..., 0])


class Noisy(parts.RandomStateCarry):
    kind: Literal["noisy"] = "noisy"

    def build(self, spec):
        return NoisyModule()


class NoisyModule(parts.CarryModule):
    def begin(self, x, noise, rows):
        return {"hidden": noise, "source": x}

    def enter(self, state, rows):
        return 0.5 * state["hidden"] + state["source"]


def test_a_recurrent_mixer_a_random_state_and_a_rule_on_logits_obey_the_identities():
    spec = design("huginn", size=1, loops=3, mixers=["recurrent"], carry="noisy")
    ids = random_ids(1, 40)
    doubts = 1 - testing.lively(spec)(ids, 1).logits.softmax(-1).amax(-1)
    spec = spec.replace(halting={"kind": "sure", "threshold": doubts.quantile(0.5).item()})
    assert (testing.lively(spec)(ids).loops == 1).sum() == 20
    testing.check(spec)


def test_a_mixer_cannot_write_past_the_cache_that_it_declared():
    with pytest.raises(looplm.LooplmError, match="in the sizes of its cache"):
        looplm.LLM(looplm.build("ouro", size=1, mixers=[Recurrent(claimed_heads=1)]))


def test_a_window_that_a_mixer_would_ignore_is_refused():
    with pytest.raises(looplm.LooplmError, match="does not read the window"):
        design(EVERY_PART, kv="shared-window")


def test_a_scale_is_not_folded_into_a_part_that_names_no_output_weights():
    mlp = {"kind": "squared-relu", "width": 8}
    model = looplm.build("vanilla", size=1, loops=2, conditioning="residual-scale", mlp=mlp)
    with pytest.raises(looplm.LooplmError, match="cannot be unrolled"):
        looplm.convert.unroll(model)
