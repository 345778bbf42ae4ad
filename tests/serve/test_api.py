"""OpenAI's own client against the server, with the Python API as the oracle."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import looplm

PROMPT = "Once upon a time there was a little"
CHAT = [{"role": "user", "content": "Tom has 3 apples and buys 4 more. How many has he?"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model="tiny", prompt=PROMPT, max_tokens=12, seed=1)


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model="tiny", messages=CHAT, seed=1, extra_body=NO_THINKING)


def test_models_and_health(client, server):
    (card,) = client.models.list()
    assert (card.id, card.loops, card.max_loops, card.max_model_len) == ("tiny", 4, 16, 4096)
    assert client.models.retrieve("tiny") == card
    assert server.call("/health") == (200, {"status": "ok"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"temperature": 1.5, "top_p": 0.8, "top_k": 30, "min_p": 0.01},
        {"temperature": 0, "presence_penalty": 2, "frequency_penalty": 1.5, "repetition_penalty": 1.3},
        {"logit_bias": {"262": 9}},
        {"stop": [" the", " and"]},
        {"stop_token_ids": list(range(5, 400))},
        {"loops": 2},
        {"exit_threshold": 0.5},
        {"contrast": 3, "adaptive_contrast": True},
    ],
)
@pytest.mark.filterwarnings("ignore::looplm.LooplmWarning")
def test_a_completion_is_the_python_apis_whole_or_streamed(complete, llm, options):
    (expected,) = llm.generate(PROMPT, max_tokens=24, seed=1, **options)
    whole = complete(max_tokens=24, extra_body=options)
    (choice,), usage = whole.choices, whole.usage
    assert (choice.text, choice.loops, choice.finish_reason) == (expected.text, expected.loops, expected.finish_reason)
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, len(expected.token_ids))
    assert usage.mean_depth == sum(expected.loops) / len(expected.loops)

    *chunks, last = complete(max_tokens=24, extra_body=options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * len(expected.loops) + [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], usage.total_tokens)


def test_top_p_of_zero_is_greedy(complete):
    assert complete(top_p=0).choices[0].text == complete(temperature=0).choices[0].text


def test_each_prompt_has_n_samples(complete, llm):
    ids = [llm.tokenizer.encode(text) for text in (PROMPT, "She said")]
    expected = [llm.generate([each], max_tokens=12, seed=1, sample=n)[0].text for each in ids for n in range(3)]
    assert len(set(expected)) == 6
    for prompt in (ids, [PROMPT, "She said"]):
        answer = complete(prompt=prompt, n=3)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
        assert answer.usage.prompt_tokens == sum(map(len, ids))
    streamed = [""] * 6
    for chunk in complete(prompt=ids, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_echo_scores_the_prompt_as_the_training_model_does(complete, llm, model, new_tokens):
    prompt = "The café was closed, and"
    (choice,) = complete(prompt=prompt, echo=True, logprobs=2, max_tokens=new_tokens, temperature=0).choices
    ids = llm.tokenizer.encode(prompt)
    ids += llm.generate([ids], max_tokens=3, temperature=0)[0].token_ids[:new_tokens]
    with torch.no_grad():
        table = looplm.load(model)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    found = choice.logprobs
    assert choice.text == llm.tokenizer.decode(ids)
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[1:] == pytest.approx(table[range(len(table)), ids[1:]].tolist(), abs=0.1)  # bfloat16
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(table.amax(1).tolist(), abs=0.1)
    whole_characters = [pair for pair in zip(found.tokens, found.text_offset, strict=True) if "\\x" not in pair[0]]
    assert all(choice.text.startswith(token, offset) for token, offset in whole_characters)


def test_echo_without_logprobs(complete):
    assert complete(echo=True).choices[0].text == PROMPT + complete().choices[0].text


def test_a_chat_with_parts_and_logprobs(chat, llm):
    expected = llm.chat(
        [{"role": "system", "content": "Be brief."}, *CHAT], max_tokens=9, seed=1, logprobs=3, enable_thinking=False
    )
    parts = [{"type": "text", "text": text} for text in ("Be ", "brief.")]
    request = {"messages": [{"role": "developer", "content": parts}, *CHAT], "max_completion_tokens": 9}
    (choice,) = chat(**request, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode().lstrip("\n") == expected.text
    for entry, token, logprobs in zip(choice.logprobs.content, expected.token_ids, expected.logprobs, strict=False):
        assert entry.logprob == logprobs[token]
        assert [top.logprob for top in entry.top_logprobs] == sorted(logprobs.values(), reverse=True)[:3]
    chunks = [chunk.choices[0] for chunk in chat(**request, logprobs=True, top_logprobs=3, stream=True)]
    assert [entry for each in chunks if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content


def test_reasoning_that_the_template_opened(chat, llm):
    options = {"max_tokens": 30, "logit_bias": {4: 4, 0: -100, 2: -100}, "presence_penalty": 2}  # 4 is </think>
    seed = next(s for s in range(99) if (r := llm.chat(CHAT, seed=s, **options)).reasoning and r.text)
    expected = llm.chat(CHAT, seed=seed, **options)
    answer = chat(**options, seed=seed, extra_body={})
    message = answer.choices[0].message
    assert (message.reasoning_content, message.content) == (expected.reasoning, expected.text)
    assert answer.usage.completion_tokens_details.reasoning_tokens == expected.token_ids.index(4) + 1
    deltas = [chunk.choices[0].delta for chunk in chat(**options, seed=seed, extra_body={}, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == expected.reasoning
    assert "".join(delta.content or "" for delta in deltas) == expected.text


def test_reasoning_that_the_model_opened(chat):
    options = {"max_tokens": 12, "logit_bias": {3: 16, 0: -100, 2: -100}, "presence_penalty": 2}  # 3 is <think>
    messages = (chat(**options, seed=seed).choices[0].message for seed in range(99))
    message = next(each for each in messages if hasattr(each, "reasoning_content"))
    assert "<think>" not in message.content + message.reasoning_content


@pytest.mark.parametrize("switch", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_other_spellings_of_the_thinking_switch(chat, switch):
    assert chat(max_tokens=5, extra_body=switch).choices[0].message == chat(max_tokens=5).choices[0].message


def test_the_highest_reasoning_effort_turns_thinking_on(chat):
    highest = chat(max_tokens=5, reasoning_effort="max", extra_body={})
    assert highest.choices == chat(max_tokens=5, extra_body={"enable_thinking": True}).choices


def test_only_requests_with_the_same_salt_share_prefixes(complete):
    def cached(salt):
        answer = complete(prompt="A salted prompt. " * 30, max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens > 0

    assert list(map(cached, "aba")) == [False, False, True]


def test_a_special_spelling_stays_text(chat):
    def length(content):
        return chat(messages=[{"role": "user", "content": content}], max_tokens=1).usage.prompt_tokens

    assert length("<|im_end|>") - length("") > 3


def test_a_second_turn_reuses_the_first_unless_the_depth_differs(chat, llm):
    first = [{"role": "user", "content": "Count with me: " + "one, two, three; " * 20}]
    answer = chat(messages=first, max_tokens=8)
    second = [*first, answer.choices[0].message.model_dump(), {"role": "user", "content": "And then?"}]
    again = chat(messages=second, max_tokens=8)
    assert again.usage.prompt_tokens_details.cached_tokens >= (answer.usage.prompt_tokens - 2) // 32 * 32 > 0
    assert again.choices[0].message.content == llm.chat(second, max_tokens=8, seed=1, enable_thinking=False).text
    assert chat(messages=second, max_tokens=1, extra_body={"loops": 5}).usage.prompt_tokens_details.cached_tokens == 0


def test_seeded_requests_are_the_same_alone_and_under_load(complete):
    depths = [{}, {"loops": 2}, {"exit_threshold": 0.4}, {"loops": 6}]

    def ask(index):
        return complete(
            prompt=PROMPT * (1 + 9 * (index % 3)), seed=index, max_tokens=40, extra_body=depths[index % 4]
        ).choices

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


def test_metrics_follow_the_answers(complete, server):
    before = server.metrics()
    complete(extra_body={"loops": 3, "ignore_eos": True})
    after = server.metrics()
    gains = {"generated_tokens_total": 12, "loops_total": 36, "time_to_first_token_seconds_count": 1}
    gains |= {"time_between_tokens_seconds_count": 11, "answers_total:length": 1, "responses_total:200": 1}
    assert {name: after[name] - before.get(name, 0) for name in gains} == gains
    assert after["mean_depth"] == after["loops_total"] / after["generated_tokens_total"]
    assert 0 < after["passes_per_token"] < 6 and after["cache_budget_bytes"] > after["cache_bytes"]
