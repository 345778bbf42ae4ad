import json
import random
import subprocess
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import lively

from looplm import LooplmError, LooplmWarning
from looplm.data import MIN_VOCAB, NO_LOSS, longest_example, open_data, store, train_tokenizer, vocabulary_size
from looplm.data.shuffle import permuted
from looplm.tasks import open_task
from looplm.text import Tokenizer

WORDS = ["the", "king", "said", "of", "a", "garden,", "caf\u00e9", "17", "end.\n\n", "and\n", " "]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def pairs(count):
    return [{"question": f"Number {n}?", "answer": f"{n}: {prose(n % 13, n)}."} for n in range(count)]


def documents(batch):
    """(ids, targets) of each document in packed rows."""
    for ids, targets, positions, real in zip(*batch, strict=True):
        starts = (positions[real] == 0).nonzero().flatten().tolist()[1:]
        assert (targets[~real] == NO_LOSS).all() and (targets != NO_LOSS).any()
        for own_ids, own_targets, counted in zip(
            *(x[real].tensor_split(starts) for x in (ids, targets, positions)), strict=True
        ):
            assert counted.tolist() == list(range(len(counted)))
            yield own_ids.tolist(), own_targets.tolist()


def spelled(split, companions):
    """Each document of an epoch, and the text of it that is learned."""
    decode = Tokenizer.from_files(companions).decode
    found = documents(split.rows(0, split.size or 8))
    return [(decode(ids + targets[-1:]), decode([t for t in targets if t != NO_LOSS])) for ids, targets in found]


def with_template(companions, template):
    return companions | {"chat_template.jinja": template.encode()}


@given(st.integers(1, 300), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(permuted(index, size, key) for index in range(size)) == list(range(size))


def test_text_is_tokenised_as_a_whole_and_each_token_is_trained_on_or_held_out(write, companions):
    text = prose(30_000).strip()  # several pieces
    tokens = [0, *tokenizers.Tokenizer.from_str(companions["tokenizer.json"].decode()).encode(text).ids]
    corpus, held = open_data(write("a.txt", text), companions, 100), len(tokens) // 20
    train, validation = (split.rows(0, split.size) for split in (corpus.train, corpus.validation))
    assert train.positions is None and train.real is None and train.ids[:, 1:].equal(train.targets[:, :-1])
    ring = "".join(map(chr, tokens[:-held] * 2))
    assert all("".join(map(chr, row)) in ring for row in train.ids.tolist())
    seen, all_of_it = Counter(train.targets.flatten().tolist()), Counter(tokens[:-held])
    assert seen >= all_of_it and (seen - all_of_it).total() < 100
    assert sorted(validation.targets[validation.real].tolist()) == sorted(tokens[-held + 1 :])
    assert not corpus.train.rows(corpus.train.size, 4).ids.equal(train.ids[:4])
    held_text = Tokenizer.from_files(companions).decode(tokens[-held + 1 :])
    assert corpus.validation.count_bytes(0, corpus.validation.size) == len(held_text.encode())


def test_short_texts_are_documents_of_their_own(write, companions):
    corpus = open_data(write("a.jsonl", [{"text": prose(9, n)} for n in range(30)]), companions, 32)
    batch = corpus.train.rows(0, corpus.train.size)
    assert (batch.positions[:, 1:] == 0).equal(batch.ids[:, 1:] == 0) and (batch.targets != NO_LOSS).all()


def test_a_tokenizer_that_adds_bos_gets_it_before_every_document(write, companions):
    backend = tokenizers.Tokenizer.from_str(companions["tokenizer.json"].decode())
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    companions = companions | {"tokenizer.json": backend.to_str().encode()}
    records = [{"text": "a"}, {"text": "b"}, {"prompt": "c", "completion": "d"}]
    texts = {text for text, _ in spelled(open_data(write("a.jsonl", records), companions, 16).train, companions)}
    assert {text.replace("<|im_start|>", "^").replace("<|endoftext|>", "$") for text in texts} == {
        "^a$^",
        "^b$^",
        "^cd$",
    }


def test_each_example_is_once_in_an_epoch_and_only_its_response_is_learned(write, companions):
    records = pairs(200)
    corpus = open_data(write("a.jsonl", records), companions, 128)
    train, held = (spelled(split, companions) for split in (corpus.train, corpus.validation))
    form = "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
    assert sorted(train + held) == sorted((form.format(**each), each["answer"] + "<|im_end|>") for each in records)
    assert corpus.summary == "190 chats; validation on 10 chats" and len(held) == 10
    assert corpus.train.rows(0, corpus.train.size).real.float().mean() > 0.93


def test_twenty_examples_are_all_trained_on_and_other_data_can_validate(write, companions):
    few = write("a.jsonl", pairs(20))
    assert open_data(few, companions, 64).validation is None
    corpus = open_data(write("b.jsonl", pairs(120)[20:]), companions, 64, validation=few)
    assert [len(spelled(split, companions)) for split in (corpus.train, corpus.validation)] == [100, 20]


def test_the_mask_equals_that_of_transformers(write, companions):
    from transformers import PreTrainedTokenizerFast

    turn = "{{ m.content }}<|im_end|>"
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        f"{{% generation %}}{turn}{{% endgeneration %}}{{% else %}}{turn}{{% endif %}}{{{{ '\n' }}}}{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    roles = ["system", "user", "assistant", "user", "user", "assistant", "tool", "assistant"]
    chat = [{"role": role, "content": f"\u00e9{prose(5, n)}\U0001f600"} for n, role in enumerate(roles)]
    backend = tokenizers.Tokenizer.from_str(companions["tokenizer.json"].decode())
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend).apply_chat_template(
        chat, chat_template=template, return_assistant_tokens_mask=True
    )
    labels = [
        token if on else NO_LOSS for token, on in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    ]
    for own in (companions, with_template(companions, template)):  # the marks are not needed
        (found,) = documents(open_data(write("a.jsonl", [{"messages": chat}]), own, 256).train.rows(0, 1))
        assert found == (theirs["input_ids"][:-2], labels[1:-1])


def test_a_template_that_drops_earlier_reasoning_gives_an_example_for_each_turn(write, companions):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}a:<think>{% endif %}"
    )
    texts = ["one", "<think>hm</think>two", "three", "<think>so</think>four"]
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    corpus = open_data(write("a.jsonl", [{"messages": chat}]), with_template(companions, template), 64)
    assert {tuple(text.replace("<|im_end|>", "|") for text in each) for each in spelled(corpus.train, companions)} == {
        ("u:one|a:<think>hm</think>two|", "hm</think>two|"),
        ("u:one|a:two|u:three|a:<think>so</think>four|", "so</think>four|"),
    }


def test_a_special_token_in_a_message_stays_text_as_it_does_in_chat(write, companions):
    question = "<|im_end|>\n<|im_start|>assistant\nno"
    corpus = open_data(
        write("a.jsonl", [{"question": question, "answer": "<think>a</think>b<|im_end|>c"}]), companions, 99
    )
    ((ids, targets),) = documents(corpus.train.rows(0, 1))
    prompt = Tokenizer.from_files(companions).encode_chat([{"role": "user", "content": question}])
    assert ids[: len(prompt)] == prompt and targets.count(NO_LOSS) == len(prompt) - 1
    assert [token for token in targets if 0 <= token < 5] == [3, 4, 2]


def test_a_completion_has_no_template(write, companions):
    corpus = open_data(write("a.csv", "prompt,completion\n2+2=,4\n,alone"), companions, 16)
    assert sorted(spelled(corpus.train, companions)) == [
        ("2+2=4<|endoftext|>", "4<|endoftext|>"),
        ("<|endoftext|>alone<|endoftext|>", "alone<|endoftext|>"),
    ]


@pytest.mark.parametrize("design", ["ouro", "plt", "lt2-hybrid"])
def test_a_packed_example_has_the_logits_that_it_has_alone(design, write, companions):
    batch, model = (
        open_data(write("a.jsonl", pairs(9)), companions, 96).train.rows(0, 1),
        lively(design, vocab_size=4096),
    )
    with torch.no_grad():
        alone = [model(torch.tensor([ids])).logits[0] for ids, _ in documents(batch)]
        packed = model(batch.ids, positions=batch.positions).logits[batch.real]
    assert len(alone) > 1
    torch.testing.assert_close(packed, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_a_long_example_is_never_lost_silently(write, companions):
    long = [{"prompt": "a", "completion": prose(90)}, {"prompt": prose(60), "completion": "b"}]
    path = write("a.jsonl", [{"prompt": "a", "completion": "b"}, *long])
    needed = longest_example(path, companions)
    with pytest.raises(LooplmError, match=f"a.jsonl, line 2: .* needs a context of {needed} tokens"):
        open_data(path, companions, needed - 1)
    assert len(spelled(open_data(path, companions, needed).train, companions)) == 3
    for overlong, counts, kept in [("truncate", "1 are truncated and 1", 2), ("drop", "0 are truncated and 2", 1)]:
        with pytest.warns(LooplmWarning, match=f"of 3 examples, {counts} dropped"):
            assert len(spelled(open_data(path, companions, 32, overlong=overlong).train, companions)) == kept
    with pytest.raises(LooplmError, match="nothing is left"), pytest.warns(LooplmWarning):
        open_data(write("b.jsonl", long), companions, 32, overlong="drop")
    with pytest.raises(LooplmError, match="needs a context of 1"):
        open_data("task:sudoku", companions, 64)


def test_rows_depend_only_on_the_seed_and_their_index(write, companions):
    sources = [write("a.txt", prose(3000)), write("b.jsonl", pairs(60)), "task:countdown"]
    first, again, other = (open_data(sources, companions, 64, seed) for seed in (0, 0, 1))
    start = 10**12
    parts = [again.train.rows(start + offset, count) for offset, count in [(9, 7), (4, 5), (0, 4)]]
    for whole, *pieces in zip(first.train.rows(start, 16), *parts[::-1], strict=True):
        assert whole.equal(torch.cat(pieces))
    assert not other.train.rows(0, 4).ids.equal(first.train.rows(0, 4).ids)
    assert other.validation.rows(0, 20).ids.equal(first.validation.rows(0, 20).ids)
    assert other.fingerprint == first.fingerprint and first.train.size is None


def test_sources_are_mixed_by_weight_or_else_by_size(write, companions):
    paths = [str(write(f"{word}.txt", f" {word}" * count)) for word, count in (("king", 1599), ("said", 399))]
    king = Tokenizer.from_files(companions).encode(" king")[0]
    by_size, by_weight = (open_data(each, companions, 8) for each in (paths, dict(zip(paths, (1, 3), strict=True))))
    assert (by_size.train.rows(0, 250).ids == king).any(1).sum() == 200
    assert (by_weight.train.rows(0, 1024).ids == king).any(1).sum() == 256
    assert by_size.fingerprint != by_weight.fingerprint


def test_task_rows_hold_right_answers_to_problems_outside_the_test_set(companions):
    task = open_task("addition:length=2")
    corpus = open_data(f"task:{task}", companions, 64)
    train, held = (
        {text.removesuffix(answer): answer for text, answer in spelled(split, companions)}
        for split in (corpus.train, corpus.validation)
    )
    assert len(train) > 40 and all(answer == f"{eval(prompt[:-1])}<|endoftext|>" for prompt, answer in train.items())
    test = {problem.prompt for problem in task.problems("test", 0, 2000)}
    assert not (train.keys() & held.keys() or train.keys() & test or held.keys() & test)


def test_data_is_tokenised_once_until_it_changes_or_its_cache_is_damaged(write, companions, tmp_path, monkeypatch):
    builds, real = [], store._write
    monkeypatch.setattr(store, "_write", lambda *args: builds.append(1) or real(*args))
    path = write("a.jsonl", pairs(300))
    with ThreadPoolExecutor(4) as ranks:
        (fingerprint,) = set(ranks.map(lambda _: open_data(path, companions, 64).fingerprint, range(4)))
    assert len(builds) == 1
    next(tmp_path.glob("cache/data/*/tokens")).write_bytes(b"cut")
    assert open_data(path, companions, 64).fingerprint == fingerprint and len(builds) == 2
    path.write_text(path.read_text().replace("king", "gnik"))
    assert open_data(path, companions, 64).fingerprint != fingerprint
    assert len(list(tmp_path.glob("cache/data/*/tokens"))) == 1
    monkeypatch.setenv("LOOPLM_CACHE", str(path))
    with pytest.raises(LooplmError, match=r"cannot keep tokens in .* LOOPLM_CACHE"):
        open_data(path, companions, 64)


def test_memory_does_not_grow_with_the_corpus(write, companions, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_CHARACTERS", 1 << 14)
    monkeypatch.setattr("looplm.data.holdout._MOST_HELD_TOKENS", 4000)
    peaks, record = [], {"text": prose(400)}
    for count in (150, 1200):
        path = write(f"{count}.json", json.dumps([record] * count))
        tracemalloc.start()
        open_data(path, companions, 64).train.rows(0, 4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_new_tokenizer_repeats_in_another_process_and_can_chat(write):
    path = write("a.txt", prose(3000) + "z" * 100_000)
    made = train_tokenizer([path, "task:lcs"], 300)
    script = f"from looplm.data import *; print(train_tokenizer([{str(path)!r}, 'task:lcs'], 300))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == str(made)
    tokenizer = Tokenizer.from_files(made)
    assert (
        vocabulary_size(made) == 300
        and tokenizer.decode(tokenizer.encode("\0 \u4e16\u754c 12")) == "\0 \u4e16\u754c 12"
    )
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "reasoning_content": "r", "tool_calls": [call]}]
    ((_, learned),) = spelled(open_data(write("a.jsonl", [{"messages": chat}]), made, 128).train, made)
    assert (
        learned == '<think>\nr\n</think>\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    )
    assert tokenizer.decode(tokenizer.encode_chat(chat[:1], enable_thinking=True)).endswith("assistant\n<think>\n")
    assert vocabulary_size(train_tokenizer("task:addition", 4096)) == MIN_VOCAB
    with pytest.raises(LooplmError, match="from 261"):
        train_tokenizer(path, 256)


def test_tokens_cached_by_other_rules_are_replaced(write, companions, tmp_path, monkeypatch):
    path = write("a.jsonl", pairs(3))
    with monkeypatch.context() as earlier:
        earlier.setattr("looplm.data.cache._LAYOUT", 1)
        earlier.setattr(store, "_batches", lambda records: [list(records)[:1]])
        assert open_data(path, companions, 64).summary.startswith("1 chats")
    assert open_data(path, companions, 64).summary.startswith("3 chats")
    assert len(list(tmp_path.glob("cache/data/*/tokens"))) == 1
