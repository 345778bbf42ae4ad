import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import folder, lively, random_ids

import looplm
from looplm import LooplmError
from looplm.data import NO_LOSS, train_tokenizer, vocabulary_size
from looplm.evaluate import Loss, grid, sweep
from looplm.evaluate.depths import score_depths
from looplm.evaluate.measurement import mean_interval, share_interval
from looplm.evaluate.report import table
from looplm.evaluate.scorer import Scorer
from looplm.text import Tokenizer

OURO = str(folder("trained-ouro"))
TOKENIZER = Tokenizer.from_folder(folder("trained-ouro"))

pytestmark = pytest.mark.filterwarnings("ignore:loops=")


def run(data, model=OURO, context=None, generated_tokens=64, seed=0, **choices):
    return list(sweep(Loss(data, context), grid(model, **choices), seed, generated_tokens))


@torch.no_grad()
def losses(model, tokens, **options):
    tokens = torch.tensor(tokens)
    return F.cross_entropy(model(tokens[None, :-1], **options).logits[0], tokens[1:], reduction="none")


def test_every_token_and_byte_of_a_text_counts_once(book):
    model, tokens = looplm.load(OURO), [0, *TOKENIZER.encode(book.read_text(encoding="utf-8"))]
    for report in run(book, context=50, loops=[1, 4]):
        windows = [tokens[start : start + 51] for start in range(0, len(tokens) - 1, 50)]
        nats = float(torch.cat([losses(model, window, loops=report["loops"]) for window in windows]).sum())
        assert (report["tokens"], report["bytes"]) == (len(tokens) - 1, book.stat().st_size)
        assert report["loss"] == pytest.approx(nats / report["tokens"], rel=1e-5)
        assert report["bits_per_byte"] == pytest.approx(nats / math.log(2) / report["bytes"], rel=1e-5)
        assert report["loss_interval"][0] < report["loss"] < report["loss_interval"][1]
        assert report["mean_depth"] == report["loops"] and "generated" not in report


@pytest.mark.parametrize("threshold", [None, 1.0], ids=["pytorch", "engine"])
def test_documents_stand_alone_and_a_chat_is_scored_on_its_responses(threshold, tmp_path):
    texts, model = ["The king", "said nothing at all.", "No"], looplm.load(OURO)
    chat = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, [*texts, "Yes"], strict=True)
    ]
    (tmp_path / "a.json").write_text(json.dumps([*texts, {"messages": chat}]))
    expected = [losses(model, [0, *TOKENIZER.encode(text)]) for text in texts]
    for turn in (1, 3):
        reply = [*TOKENIZER.encode(chat[turn]["content"]), 2]
        expected.append(losses(model, TOKENIZER.encode_chat(chat[:turn]) + reply)[-len(reply) :])
    (report,) = run(tmp_path / "a.json", exit_threshold=threshold)
    assert report["loss"] == pytest.approx(float(torch.cat(expected).mean()), rel=1e-5)
    assert report["bytes"] == len("".join([*texts, texts[1], "Yes"]))


@pytest.mark.parametrize("design", [*looplm.TEXT_PRESETS, "logit-rule"])
def test_shared_loops_give_what_each_depth_gives_alone(design):
    model = (
        lively("huginn", size=1, halting={"kind": "kl", "threshold": 0.05})
        if design == "logit-rule"
        else lively(design, size=1)
    )
    ids, targets, depths = random_ids(2, 12), random_ids(2, 12, seed=1), [3, 1, 2, 5]
    targets[1, 7:] = NO_LOSS
    for depth, scored in zip(depths, score_depths(model, ids, targets, depths, seed=7), strict=True):
        output, wanted = model(ids, depth, seed=7), targets != NO_LOSS
        torch.testing.assert_close(
            scored.losses, F.cross_entropy(output.logits[wanted], targets[wanted], reduction="none")
        )
        assert scored.loops == output.loops[wanted].sum()


@pytest.mark.parametrize(
    ("design", "options", "shares"),
    [("ouro", {"exit_threshold": 0.7}, True), ("universal", {}, True), ("plt", {}, False), ("huginn", {}, False)],
)
def test_the_engine_shares_loops_where_it_can_and_gives_what_the_model_gives(design, options, shares):
    model = lively(design, size=1)
    llm, ids = looplm.LLM(model, prefill_chunk=16, prefix_cache=False), random_ids(1, 40)
    scorer = Scorer(llm, [1, 2, 4], seed=0, **options)
    for depth in (2, 4, 1):
        before, output = llm.engine.runner.row_passes, model(ids[:, :-1], depth, **options)
        whole, ending = scorer.at(depth, [(ids[0].tolist(), 1), (ids[0, :30].tolist(), 25)])
        expected = -F.cross_entropy(output.logits[0], ids[0, 1:], reduction="none").detach().numpy()
        np.testing.assert_allclose([*whole.logprobs, *ending.logprobs], [*expected, *expected[24:29]], atol=1e-4)
        assert whole.loops.tolist() == output.loops[0].tolist()
        assert (llm.engine.runner.row_passes == before) == (shares and depth != 2)


def test_a_sweep_of_depths_runs_only_the_loops_of_the_deepest():
    model, calls = lively("ouro", size=1), []
    model.stages[0].register_forward_hook(lambda *_: calls.append(1))
    seconds = [each.seconds for each in score_depths(model, random_ids(1, 8), random_ids(1, 8), [1, 2, 3, 4], 0)]
    assert len(calls) == 4 and min(seconds) > 0


def test_with_exits_off_the_adaptive_path_gives_the_same_loss_and_results_state_depth_and_prefill(book):
    plain, never, early = run(book, exit_threshold=[None, 1.0, 0.4], generated_tokens=0)
    assert (plain["backend"], never["backend"]) == ("pytorch", "engine")
    assert never["loss"] == pytest.approx(plain["loss"], abs=1e-5) and not never["lossy"]
    assert (never["mean_depth"], never["prefill"]) == (4, "full depth")
    tokens = [0, *TOKENIZER.encode(book.read_text(encoding="utf-8"))]
    model = looplm.load(OURO)
    assert early["loss"] == pytest.approx(float(losses(model, tokens, exit_threshold=0.4).mean()), abs=1e-4)
    assert early["mean_depth"] == pytest.approx(
        float(model(torch.tensor([tokens[:-1]]), exit_threshold=0.4).loops.float().mean())
    )
    assert early["mean_depth"] < 4 and early["prefill"] == "exits as in decoding" and early["lossy"]
    assert early["change"] == pytest.approx(early["loss"] - plain["loss"], abs=1e-6)


def test_the_seed_chooses_the_initial_state_in_both_back_ends(book, saved):
    model = saved("huginn", loops=1)
    first, second = (
        [each["loss"] for each in run(book, model, seed=seed, exit_threshold=[None, 1.0])] for seed in (0, 1)
    )
    assert first[0] == pytest.approx(first[1], abs=1e-5) and second[0] == pytest.approx(second[1], abs=1e-5)
    assert abs(first[0] - second[0]) > 1e-3


def test_generated_text_shows_harm_that_scoring_cannot(book, saved):
    exact, shared, rounded = (
        next(each for each in run(book, saved("ouro"), **choice) if each["lossy"] == lossy)
        for choice, lossy in [
            ({"quantize": [None, "int8"]}, False),
            ({"kv": "last-loop"}, True),
            ({"quantize": "int8"}, True),
        ]
    )
    assert shared["loss"] == pytest.approx(exact["loss"], abs=1e-5) and "every loop's KV" in shared["prefill"]
    assert shared["generated"]["kl"] > 5 * rounded["generated"]["kl"] > 0
    assert shared["generated"]["agreement"] < rounded["generated"]["agreement"]
    assert shared["generated"]["tokens"] == 8 * 64 and exact["generated"]["ms_per_token"] > 0
    assert "kl" not in exact["generated"]


def test_a_checkpoints_stop_strings_do_not_cut_the_generated_text(book, saved):
    model = saved("ouro", {"generation_config.json": json.dumps({"stop_strings": list("aeiou ")}).encode()})
    (report,) = run(book, model, loops=1, quantize="int8")
    assert report["generated"]["tokens"] == 8 * 64


def test_a_sweep_of_initial_states_tells_them_apart(book, saved):
    reports = run(book, saved("huginn"), loops=1, initial_state=["random", "zeros"])
    assert [report["initial_state"] for report in reports] == ["random", "zeros"]
    assert table(reports).columns[0].header == "initial state"


def test_the_estimate_of_kl_agrees_with_a_sum_over_the_vocabulary():
    from looplm.evaluate import Setting
    from looplm.evaluate.generated import Generated

    setting, model = Setting(OURO, "float32", exit_threshold=0.0), looplm.load(OURO)
    llm = setting.open()
    text = Generated.sample(llm, setting, [TOKENIZER.encode("The king said")], 64, 0)
    ids = torch.tensor(
        [prompt + result.token_ids[:-1] for prompt, result in zip(text.prompts, text.results, strict=True)]
    )
    with torch.no_grad():
        lossy, exact = (model(ids, loops).logits[:, -64:].log_softmax(-1) for loops in (1, 4))
    found = text.against(llm)
    assert found["kl"] == pytest.approx(float((lossy.exp() * (lossy - exact)).sum(-1).mean()), rel=0.3)
    assert found["agreement"] == pytest.approx(float((lossy.argmax(-1) == exact.argmax(-1)).float().mean()), abs=0.005)


def test_the_window_is_the_context_that_the_model_was_trained_at(book, saved):
    model = saved("vanilla", {"generation_config.json": b'{"trained_context": 40, "eos_token_id": 0}'})
    assert (
        run(book, model)[0]["loss"]
        == run(book, model, context=40)[0]["loss"]
        != run(book, model, context=41)[0]["loss"]
    )


@pytest.fixture(scope="module")
def by_bytes(book, tmp_path_factory):
    """A model with another tokenizer, and a shorter trained context."""
    companions = train_tokenizer(book, 261)
    model = lively("vanilla", size=1, vocab_size=vocabulary_size(companions))
    model.companions = companions | {"generation_config.json": b'{"trained_context": 24}'}
    path = tmp_path_factory.mktemp("bytes")
    model.save(path)
    return str(path)


@pytest.mark.parametrize("limit", [3, None])
def test_models_side_by_side_are_scored_on_the_same_windows(book, by_bytes, tmp_path, limit):
    texts = [book.read_text(encoding="utf-8")[:150], "No", "The caf\u00e9 was far. " * 3]
    (tmp_path / "a.json").write_text(json.dumps(texts))
    benchmark = Loss(tmp_path / "a.json", limit=limit)
    settings = grid([OURO, by_bytes], loops=1)
    first, second = sweep(benchmark, settings)
    assert first["bytes"] == second["bytes"] and first["context"] == second["context"] == 24
    windows = [
        [b"".join(map(each.source.tokenizer.visible_bytes, run.targets.tolist())) for run in benchmark.data(each).runs]
        for each in settings
    ]
    assert windows[0] == windows[1]
    assert len(windows[0]) == limit if limit else b"".join(windows[0]) == "".join(texts).encode()
    headers = [column.header for column in table([first, second]).columns]
    assert "bits_per_byte" in headers and "loss" not in headers


def test_a_limit_counts_chats_however_a_template_splits_them(saved, tmp_path):
    """One template marks the last turn, so each reply is scored in a run of its own."""
    turn = "{% for m in messages %}<|im_start|>{{ m.role }}MARK\n{{ m.content }}<|im_end|>{% endfor %}"
    turn += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    marks = ["", "{% if m.role == 'user' and loop.revindex < 3 %}!{% endif %}"]
    models = [saved("vanilla", {"chat_template.jinja": turn.replace("MARK", mark).encode()}) for mark in marks]
    roles = ["user", "assistant"] * 2
    chats = [{"messages": [{"role": role, "content": "no " * n + "sir"} for role in roles]} for n in range(4)]
    (tmp_path / "a.json").write_text(json.dumps(chats))
    benchmark = Loss(tmp_path / "a.json", limit=2)
    assert [report["bytes"] for report in sweep(benchmark, grid(models))] == [18, 18]
    assert [len(benchmark.data(each).runs) for each in grid(models)] == [2, 4]


def test_intervals_cover_the_truth_95_times_in_100():
    from scipy.stats import binomtest

    assert share_interval(3 / 40, 40) == pytest.approx(binomtest(3, 40).proportion_ci(method="wilson"), abs=1e-4)
    generator = np.random.default_rng(0)
    series = generator.normal(size=(1000, 100)).repeat(20, 1)  # like passages, in which tokens are alike
    assert 0.93 < np.mean([low < 0 < high for low, high in map(mean_interval, series)]) < 0.97


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"loops": [1, 0]}, "loops must be a whole number"),
        ({"quantize": "int3"}, "quantize must be none, int8, int4"),
        ({"dtype": "half"}, "dtype must be"),
        ({"kv": "shared-window"}, "need weights that the model does not have"),
        ({"exit_threshold": 2}, "exit_threshold must be"),
        ({"loop": 2}, "unknown setting 'loop'"),
        ({"context": 5000}, "context 5000 is more than the 4096"),
        ({"generated_tokens": 8}, "from 64"),
        ({"model": [OURO, str(folder("ouro"))]}, "no tokenizer.json"),
        ({"loops": range(1, 200), "exit_threshold": [0.1] * 9}, "at most 1024 settings"),
    ],
)
def test_a_bad_setting_is_refused_before_any_runs(choices, message, book, monkeypatch):
    monkeypatch.delattr(Loss, "measure_exact")
    with pytest.raises(LooplmError, match=message):
        run(book, **choices)


def test_a_sweep_of_no_settings_is_refused(book):
    with pytest.raises(LooplmError, match="at least one setting"):
        list(sweep(Loss(book), []))
