import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import folder, lively, random_ids

import looplm
from looplm import LooplmError, convert
from looplm.convert.tying import low_rank

IDS = random_ids(2, 12)
GROUPED = {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 8}
BIASED = GROUPED | {"qkv_bias": True, "out_bias": True}
pytestmark = pytest.mark.filterwarnings("ignore:loops=")


def plain(blocks=6, qk_norm="none", mixer=GROUPED, **changes):
    return lively("vanilla", size=1, shape={"core": blocks}, mixers=[mixer | {"qk_norm": qk_norm}], **changes)


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def count(model):
    return sum(value.numel() for value in model.parameters())


@pytest.mark.parametrize(
    "source",
    [{}, {"qk_norm": "head", "tied_head": True}, {"mixer": BIASED}, {"mixer": GROUPED | {"window": 5}}],
    ids=["llama", "qwen3", "qwen2", "mistral"],
)
class TestIdentities:
    def test_the_zero_identity_adapter_reproduces_the_source_at_any_depth(self, source):
        model = plain(**source)
        looped = convert.retrofit(model, prelude=2, coda=1)
        for loops in (1, 4, 7):
            close(looped(IDS, loops).logits, model(IDS).logits)

    @pytest.mark.parametrize(("loops", "ends"), [(2, {}), (3, {"prelude": 0, "coda": 0})])
    def test_full_rank_relaxation_reproduces_the_source(self, source, loops, ends):
        model = plain(**source)
        tied = convert.tie(model, loops, rank=64, **ends)
        assert tied.spec.shape.core == 2
        close(tied(IDS).logits, model(IDS).logits)
        for got, want in zip(convert.unroll(tied).parameters(), model.parameters(), strict=True):
            close(got, want)

    def test_one_loop_of_an_upcycled_model_is_the_source(self, source):
        model = plain(**source)
        for options in ({}, {"norm": False}, {"order": "sequence"}):
            looped = convert.upcycle(model, **options)
            assert count(looped) == count(model)
            assert looped(IDS, 1).logits.equal(model(IDS).logits)
            assert not looped(IDS).logits.allclose(model(IDS).logits, atol=0.01)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Qwen2", "Mistral"])
def test_upcycling_is_transformers_model_fed_its_own_output(family, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=256, num_hidden_layers=4, head_dim=8, **sizes)
    oracle = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    with torch.no_grad():
        for value in oracle.parameters():
            value += 0.1 * torch.randn_like(value)
    oracle.save_pretrained(tmp_path)
    close(convert.upcycle(tmp_path)(IDS).logits, oracle(inputs_embeds=oracle.model(IDS).last_hidden_state).logits)

    del oracle.model.layers[1]
    close(convert.retrofit(tmp_path, prelude=1, core=1, coda=1)(IDS).logits, oracle(IDS, use_cache=False).logits)


def test_tying_loses_less_as_the_rank_grows_and_at_zero_is_the_mean():
    model = plain()
    tied = [convert.tie(model, rank=rank) for rank in (0, 8, 32)]
    errors = [(each(IDS).logits - model(IDS).logits).norm() for each in tied]
    assert errors == sorted(errors, reverse=True)
    assert count(tied[0]) < count(tied[1]) < count(model)
    blocks = model.stages[0].blocks
    close(tied[0].stages[1].blocks[1].mlp.down.weight, (blocks[2].mlp.down.weight + blocks[4].mlp.down.weight) / 2)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 40))
def test_low_rank_is_nearly_the_best(rows, columns, rank):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    left, right = low_rank(matrix, rank)
    assert (left.shape, right.shape) == ((rows, rank), (rank, columns))
    assert (matrix - left @ right).norm() <= 1.005 * torch.linalg.svdvals(matrix)[rank:].norm() + 1e-3


def test_factors_of_no_difference_can_still_learn():
    left, right = low_rank(torch.zeros(20, 12), 4)
    assert not left.any()
    close(right @ right.T, torch.eye(4))


@given(st.integers(2, 9), st.integers(2, 4), st.sampled_from([{}, {"prelude": 0}, {"coda": 0}]))
def test_tying_keeps_the_depth(blocks, loops, ends):
    model = plain(blocks)
    if blocks < loops:
        with pytest.raises(LooplmError, match="do not divide"):
            convert.tie(model, loops, rank=0, **ends)
        return
    shape = convert.tie(model, loops, rank=0, **ends).spec.shape
    assert shape.prelude + loops * shape.core + shape.coda == blocks
    assert all(getattr(shape, end) == 0 for end in ends)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("loopie", {}),
        ("relaxed", {"shape": {"prelude": 1, "core": 2, "coda": 1}}),
        ("lt2-hybrid", {"carry": "none", "conditioning": "lora", "loops": 2}),
        ("loopie", {"conditioning": "residual-scale"}),
        ("vanilla", {"conditioning": "residual-scale", "loops": 2, "mixers": [BIASED]}),
        ("vanilla", {"conditioning": "lora", "loops": 2, "mixers": [BIASED]}),
        ("vanilla", {"loops": 2, "shape": {"core": 2}, "overrides": [{"blocks": [1], "norms": "after-sum"}]}),
        ("vanilla", {"conditioning": "residual-scale", "loops": 3, "norms": "around-branch"}),
    ],
)
def test_unrolling_changes_no_output(name, changes):
    model = lively(name, **changes)
    for loops in (None, 4):
        close(convert.unroll(model, loops)(IDS).logits, model(IDS, loops).logits)


def test_a_converted_model_runs_in_the_engine_and_leaves_its_source_alone(tmp_path):
    model = plain()
    before, options = model(IDS).logits, {"max_tokens": 8, "temperature": 0}
    for index, looped in enumerate([convert.retrofit(model), convert.tie(model, rank=64)]):
        looped.save(tmp_path / str(index))
        (got,), (want,) = (looplm.LLM(each).generate([[1, 2]], **options) for each in (tmp_path / str(index), model))
        assert got.token_ids == want.token_ids
        with torch.no_grad():
            looped.embedding.zero_()
    assert model(IDS).logits.equal(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convert.upcycle(folder("ouro")), "looped already"),
        (lambda: convert.upcycle(plain(), 0), "loops"),
        (lambda: convert.upcycle(plain(), order="sequence", norm=True), "final norm"),
        (lambda: convert.retrofit(plain(), prelude=3, coda=3), "more than the model's 6 blocks"),
        (lambda: convert.retrofit(plain(), core=0), "core must be"),
        (lambda: convert.tie(plain(), prelude=1, coda=0), "5 blocks between"),
        (lambda: convert.tie(plain(), rank=65), "already loses nothing"),
        (lambda: convert.tie(looplm.build("loopie", loops=1)), "experts cannot be tied"),
        (lambda: convert.retrofit(plain(overrides=[{"blocks": [1], "norms": "after-sum"}])), "all alike"),
        (lambda: convert.unroll(folder("nanbeige")), "carry 'norm'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(LooplmError, match=message):
        call()


def test_the_command(tmp_path, capsys):
    from looplm.cli import app

    def run(*options):
        app(["convert", str(tmp_path / "source"), *map(str, options)], standalone_mode=False)

    source = plain(vocab_size=4096)
    source.companions = looplm.load(folder("trained-ouro")).companions
    source.save(tmp_path / "source")
    run("--out", tmp_path / "tied", "--method", "tie", "--rank", 4, "--json")
    assert json.loads(capsys.readouterr().out)["parameters"] == count(looplm.load(tmp_path / "tied"))
    assert looplm.load(tmp_path / "tied").companions == source.companions
    with pytest.raises(LooplmError, match="exists already"):
        run("--out", tmp_path / "source")
    with pytest.raises(LooplmError, match="--rank does not apply to --method upcycle"):
        run("--out", tmp_path / "other", "--rank", 4)
    with pytest.raises(LooplmError, match="already loses nothing"):
        run("--out", tmp_path / "other", "--method", "tie", "--rank", 400)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "tied"]
    assert looplm.load(tmp_path / "source").spec == source.spec
