"""Presets, design files, and the combinations that are refused."""

import pytest

import looplm
from looplm.spec import design, preset

TOML = """preset = "ouro"
size = 3

loops = 3
conditioning = { kind = "lora", rank = 4 }
kv = "shared"
"""


@pytest.mark.parametrize("name", looplm.PRESETS)
def test_a_preset_is_small_and_one_dial_scales_it(name):
    counts = [sum(p.numel() for p in looplm.Model(preset(name, size)).parameters()) for size in (1, 2, 3, 7, 16)]
    assert counts == sorted(set(counts))
    assert counts[1] < 3e6 and preset(name).vocab_size >= 256 and preset(name).context >= 512


@pytest.mark.parametrize(("file", "encoding", "newline"), [("a.toml", "utf-8", "\n"), ("A.TOML", "utf-8-sig", "\r\n")])
def test_a_file_combines_choices_and_runs_in_the_engine(tmp_path, file, encoding, newline):
    (tmp_path / file).write_text(TOML, encoding, newline=newline)
    model = looplm.build(str(tmp_path / file))
    assert (model.spec.width, model.spec.conditioning.rank, model.spec.kv.kind) == (192, 4, "shared")
    assert looplm.LLM(model).generate([[1]], max_tokens=2)[0].loops == [3, 3]


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("plt", {"halting": "gate"}, "nothing to skip"),
        ("plt", {"kv": "last-loop"}, "cannot overwrite"),
        ("loopie", {"halting": "act"}, "a loop of its own"),
        ("loopie", {"carry": "adapter"}, "a loop of its own"),
        ("huginn", {"halting": "token-choice"}, "starts from noise"),
        ("lt2-linear", {"kv": "shared"}, "needs attention"),
        ("ouro", {"mixers": [{"kind": "attention", "heads": 3, "kv_heads": 2, "head_dim": 8}]}, "cannot share"),
        ("ouro", {"mlp": {"kind": "experts", "width": 8, "count": 2, "top_k": 3}}, "more than the 2 experts"),
        ("ouro", {"carry": "teleport"}, "teleport"),
        ("ouro", {"looops": 2}, "unknown key 'looops'"),
        ("ouro", {"loops": 10**6}, "loops"),
        ("oro", {}, "the presets are"),
    ],
)
def test_refusal_gives_the_reason(name, changes, reason):
    with pytest.raises(looplm.LooplmError, match=reason):
        design(name, **changes)


@pytest.mark.parametrize(("text", "cause"), [("size = 2\nloops = = 3\n", "line 2"), ("\n", "empty")])
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(looplm.LooplmError, match=rf"a\.toml.*{cause}"):
        design(tmp_path / "a.toml")
