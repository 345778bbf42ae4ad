"""The whole engine on the Triton kernels and on the reference operations, against the CPU's kernels."""

from unittest.mock import Mock

import pytest
import torch
from support import backend, lively, logprob_table, random_ids, with_costs

import looplm
from looplm.checkpoint.drafters import write_block_drafter
from looplm.model.block_drafter import BlockDrafter, BlockDrafterSpec
from looplm.solve import GridSolver
from looplm.spec.axes import Rope

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ATTENTION = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 16}
RELATIVE = ATTENTION | {"kind": "relative", "rank": 2, "extent": 6, "log_scale": {"start": 3, "strength": 1}}
SMALL = {"vocab_size": 40, "width": 32, "loops": 2, "shape": {"core": 1}, "mixers": [ATTENTION]}
SMALL |= {"mlp": {"kind": "swiglu", "width": 48}}
DESIGNS = {
    "ouro": {"loops": 3, "halting": {"kind": "gate", "threshold": 0.7}, "conditioning": "lora"},
    "huginn": {"shape": {"core": 1, "coda": 1}},
    "plt": {"kv": {"kind": "shared-window", "window": 4}},
    "loopie": {
        "shape": {"core": 1, "order": "sequence"},
        "mixers": [ATTENTION | {"qk_norm": "head"}],
        "mlp": {"kind": "experts", "width": 20, "count": 3, "top_k": 2},
    },
    "vanilla": {  # with those of Inkling's parts that have kernels; its pools would take the interpreter minutes
        "loops": 1,
        "mixers": [RELATIVE],
        "mlp": {"kind": "experts", "width": 20, "count": 3, "top_k": 2, "sigmoid": True, "caps": (0.5, 1)},
    },
    "lt2-linear": {"mixers": [{"kind": "deltanet", "heads": 1, "head_dim": 16}]},
}
PROMPT, SAMPLED = [1, 2, 3] * 2, {"temperature": 1, "seed": 3, "max_tokens": 5, "logprobs": 40}


@pytest.fixture
def no_trial_run(monkeypatch):
    """A graph is first run on zeros, which the interpreter takes as long over as real rows. Other tests keep that."""
    if not torch.cuda.is_available():
        pytest.importorskip("triton")
        monkeypatch.setattr("looplm.ops.cuda.backend.TritonBackend.capture", lambda _, function: function)


def small(name):
    return lively(name, **SMALL | DESIGNS[name])


def assert_alike(got, want, tolerance=1e-4):
    assert (got.token_ids, got.loops) == (want.token_ids, want.loops)
    torch.testing.assert_close(logprob_table(got.logprobs), logprob_table(want.logprobs), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_the_reference_operations_run_every_preset(name):
    model, options = lively(name), SAMPLED | {"logprobs": 256, "frequency_penalty": 1.5}
    ours, cpu = looplm.LLM(model, device=backend("reference"), prefill_chunk=7), looplm.LLM(model, device="cpu")
    prompts = [random_ids(20).tolist(), [5]]
    for _turn in range(2):
        results = ours.generate(prompts, **options)
        for got, want in zip(results, cpu.generate(prompts, **options), strict=True):
            assert_alike(got, want)
        prompts = [prompts[0] + results[0].token_ids + [7]]
    assert results[0].stats.cached_tokens >= 20


@pytest.mark.triton
@pytest.mark.parametrize("name", DESIGNS)
def test_triton_runs_the_engine_with_speculation(name):
    model = small(name)
    (got,) = with_costs(looplm.LLM(model, device=backend("triton")), 0.1).generate([PROMPT], **SAMPLED)
    assert_alike(got, looplm.LLM(model, device="cpu").generate([PROMPT], **SAMPLED)[0])


@pytest.mark.parametrize("kind", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_prompt_that_attends_both_ways_runs_whole_and_in_parts(kind, monkeypatch):
    model = lively("nanbeige", **SMALL, prefix_lm=True)
    options = SAMPLED | {"max_tokens": 2}
    (want,) = looplm.LLM(model, device="cpu").generate([PROMPT], **options)
    llm = looplm.LLM(model, device=backend(kind), prefix_cache=False)
    assert_alike(llm.generate([PROMPT], **options)[0], want)
    monkeypatch.setattr("looplm.engine.runner.PASS_ROWS", 4)
    assert_alike(llm.generate([PROMPT], **options)[0], want)


@pytest.mark.triton
def test_speculation_batch_mates_and_the_prefix_cache_change_no_bit(no_trial_run, monkeypatch):
    monkeypatch.setattr("looplm.engine.cache.prefixes.SHORTEST", 4)
    model, prompt, precision = lively("nanbeige", **SMALL), PROMPT, {"quantize": "int4"}
    (plain,) = looplm.LLM(model, speculate=False, device=backend("triton"), **precision).generate([prompt], **SAMPLED)
    llm = with_costs(looplm.LLM(model, device=backend("triton"), **precision), 0.05)
    assert llm.generate([[9], prompt], **SAMPLED)[1] == plain
    (again,) = llm.generate([prompt], **SAMPLED)
    assert (again, again.stats.cached_tokens) == (plain, len(prompt) - 1)
    assert again.stats.rows > again.stats.passes


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["small model", "block"])
def test_a_second_model_drafts_on_triton_as_on_the_cpu_and_changes_no_bit(kind, tmp_path, no_trial_run):
    model = drafter = lively("nanbeige", **SMALL)
    if kind == "block":
        drafter = tmp_path / "drafter"
        write_small_block_drafter(model.spec, drafter)
    (plain,) = looplm.LLM(model, speculate=False, device=backend("triton")).generate([PROMPT], **SAMPLED)
    drafts = []
    for device in (backend("triton"), "cpu"):
        llm = with_costs(looplm.LLM(model, drafter=drafter, device=device), 0.3)
        second_model = llm.engine.scheduler.speculator.second_model
        second_model._offer = Mock(wraps=second_model._offer)
        (result,) = llm.generate([PROMPT], **SAMPLED)
        assert device == "cpu" or result == plain
        drafts.append([call.args[1].tokens[0] for call in second_model._offer.call_args_list])
    assert drafts[0] == drafts[1] != []


def write_small_block_drafter(target, path):
    sizes = {"layers": 1, "heads": 2, "kv_heads": 1, "head_dim": 16, "mlp_width": 32, "block_size": 3, "markov_rank": 4}
    of_target = {"vocab_size": target.vocab_size, "width": target.width, "target_visits": target.visits, "taps": (0,)}
    others = {"norm_eps": 1e-5, "rope": Rope(), "context": 64, "mask_token": 0, "has_confidence": True}
    drafter = BlockDrafter(BlockDrafterSpec(**sizes, **of_target, **others))
    drafter.initialize(seed=0)
    write_block_drafter(drafter, path)


@pytest.mark.triton
@pytest.mark.parametrize("name", ["ouro", "plt"])
def test_pytorch_attends_for_the_far_part_of_a_prompt_and_nothing_else_changes_a_bit(name, no_trial_run, monkeypatch):
    """The prompt starts on our kernel and crosses a tile's edge. Ouro's early exits leave gaps among its rows."""
    long_prompts = pytest.importorskip("looplm.ops.cuda.long_prompts")
    monkeypatch.setattr(long_prompts, "TILE", 8)
    monkeypatch.setattr("looplm.engine.cache.prefixes.SHORTEST", 4)
    monkeypatch.setattr(long_prompts, "attend", Mock(wraps=long_prompts.attend))
    monkeypatch.setattr("looplm.ops.cuda.backend.TritonBackend.prompts_differ_from", 2)
    model, prompt, options = small(name), random_ids(10, vocab=40).tolist(), SAMPLED | {"max_tokens": 2}
    plain = looplm.LLM(model, speculate=False, device=backend("triton"), prefix_cache=False)
    (cold,) = plain.generate([prompt], **options)
    assert_alike(cold, looplm.LLM(model, device="cpu").generate([prompt], **options)[0])
    assert long_prompts.attend.called
    llm = with_costs(looplm.LLM(model, device=backend("triton"), prefill_chunk=7), 0.1)
    assert llm.generate([[9], prompt], **options)[1] == cold
    if name == "ouro":
        (turn,) = llm.generate(longer := [prompt + cold.token_ids], **options | {"max_tokens": 1})
        assert (turn.stats.cached_tokens, [turn]) == (10, plain.generate(longer, **options | {"max_tokens": 1}))


@pytest.mark.triton
def test_a_residual_cache_rounds_as_on_the_cpu_and_speculation_changes_no_bit(no_trial_run, monkeypatch):
    """Attention over it multiplies in bfloat16 here, so the match is not exact. PyTorch takes the prompt's end."""
    monkeypatch.setattr("looplm.ops.cuda.long_prompts.TILE", 8)
    monkeypatch.setattr("looplm.ops.cuda.backend.TritonBackend.prompts_differ_from", 4)
    model, options = lively("nanbeige", **SMALL | {"loops": 3}), SAMPLED | {"max_tokens": 2}
    cache_dtype = "residual"
    llm = looplm.LLM(model, device=backend("triton"), cache_dtype=cache_dtype, speculate=False)
    (plain,) = llm.generate([PROMPT], **options)
    assert_alike(plain, looplm.LLM(model, device="cpu", cache_dtype=cache_dtype).generate([PROMPT], **options)[0], 0.05)
    quick = with_costs(looplm.LLM(model, device=backend("triton"), cache_dtype=cache_dtype), 0.1)
    assert quick.generate([PROMPT], **options) == [plain]


@pytest.mark.triton
def test_one_graph_serves_every_loop_and_the_host_waits_once_a_pass(no_trial_run):
    device = backend("triton")
    llm = with_costs(looplm.LLM(lively("ouro", **SMALL | {"loops": 3}), device=device), 0.2)
    device.download = Mock(wraps=device.download)
    llm.engine.add(llm.prepare([1, 2], max_tokens=6, seed=0).sequence)
    while not llm.engine.is_idle:
        device.download.reset_mock()
        llm.engine.step()
        assert device.download.call_count <= 1
    assert {rows for rows, _ in llm.engine.runner.core.step.ops.graphs} <= {1, 4, 8} or device.graphs


@pytest.mark.triton
def test_buckets_hold_their_rows_and_waste_at_most_as_many_again():
    bucket = pytest.importorskip("looplm.ops.cuda.recorder").bucket
    for most in (32, 160):
        sizes = [bucket(rows, most) for rows in range(1, most + 1)]
        assert all(rows <= size <= min(most, 2 * rows) for rows, size in enumerate(sizes, 1))
        assert len(set(sizes)) <= 8


@pytest.mark.parametrize(("device", "cause"), [("tpu", "must be auto, cpu"), ("cuda:99", "is not there")])
def test_a_bad_device(device, cause):
    with pytest.raises(looplm.LooplmError, match=cause):
        looplm.LLM("demo", device=device)


def test_a_model_that_does_not_fit_names_the_option_that_would(monkeypatch):
    monkeypatch.setattr("looplm.engine.weights.free_memory", lambda _: 300_000)
    with pytest.raises(looplm.LooplmError, match=r"needs 1\.\d+ MB of memory.* with quantize int4 it needs 0\.2"):
        looplm.LLM(lively("vanilla"))


@pytest.mark.parametrize("kind", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_grids_are_answered_in_place(kind):
    model = lively("vanilla", **SMALL, in_place=True, scratch=1, carry="input", halting="solved")
    grids = random_ids(2, 9, vocab=40).tolist()
    got, want = (GridSolver(model, device=each).solve(grids, guesses=True) for each in (backend(kind), "cpu"))
    for ours, cpu in zip(got, want, strict=True):
        assert (ours.ids, ours.loops) == (cpu.ids, cpu.loops)
        assert ours.guesses[-1].probabilities == pytest.approx(cpu.guesses[-1].probabilities, abs=1e-4)
