"""Training sees the tokens that transformers gives, for every kind of tokenizer and template."""

import json
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from looplm import LooplmWarning
from looplm.data import open_data
from looplm.data.corpus import tokenised
from looplm.data.encoder import Encoder
from looplm.text import Tokenizer

WORDS = ["the", "heron", "is", "grey.", "A", "wren?", "17", "caf\u00e9", "\U0001f426", "and\nso", "two  spaces"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SPACE = "\u2581"

KINDS = st.tuples(
    st.sampled_from(["bytes", "bytes after a space", "normalizer", "metaspace first", "metaspace always"]),
    st.sampled_from(["$A", "<s> $A", "<s> $A </s>", "$A </s>"]),  # the post-processor
    st.booleans(),  # whether tokenizer.json sets truncation and padding
)
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(" ".join)


@cache
def backend_json(kind, post_processor, limited):
    backend = tokenizers.Tokenizer(models.BPE())
    is_bytes = kind.startswith("bytes")
    if is_bytes:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "bytes")
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL if is_bytes else SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if is_bytes else [],
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS[:8]), "user assistant system"], trainer)
    if not is_bytes:
        trained = json.loads(backend.to_str())["model"]
        merges = [tuple(pair) for pair in trained["merges"]]
        backend = tokenizers.Tokenizer(models.BPE(trained["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        backend.add_special_tokens(SPECIAL)
        backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
        if kind == "normalizer":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind.split()[1], split=False)
    backend.post_processor = processors.TemplateProcessing(post_processor, special_tokens=[("<s>", 1), ("</s>", 2)])
    if limited:
        backend.enable_truncation(4)
        backend.enable_padding(length=40)
    return backend.to_str()


@cache
def tokenizer_pair(kind, template=None):
    """Our files, and transformers' tokenizer, for a base model: its eos is not ChatML's end of turn."""
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    files = {"tokenizer.json": backend_json(*kind).encode(), "tokenizer_config.json": json.dumps(config).encode()}
    backend = tokenizers.Tokenizer.from_str(backend_json(*kind))
    return files, PreTrainedTokenizerFast(tokenizer_object=backend, **config)


def chatml(content, opening=""):
    turn = "{{ " + content + " }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>"
    return (
        opening + "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}" + turn + "{% endgeneration %}{% else %}" + turn + "{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}{% endif %}"
DROPS_REASONING = chatml("m.content if loop.last else m.content.split('</think>')[-1]")
TEMPLATES = [
    chatml("m.content"),
    chatml("m.content | trim", "{{ bos_token }}"),
    chatml("m.content", DEFAULT_SYSTEM),
    DROPS_REASONING,
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %} {{ m.content | trim }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "{{ eos_token }}{% endgeneration %}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
]


@st.composite
def chats(draw):
    """A chat as transformers takes it, and as a record in one of the formats."""
    system = draw(st.none() | TEXTS)
    replies = st.one_of(TEXTS, TEXTS.map("{} ".format), TEXTS.map("<think>so</think>{}".format))
    pairs = draw(st.lists(st.tuples(TEXTS, replies), min_size=1, max_size=3))
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    messages = [{"role": role, "content": text} for role, text in [("system", system), *turns] if text]
    form = draw(st.sampled_from(["openai", "tools", "parts", "sharegpt", "alpaca"]))
    if form == "tools":
        tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
        messages[-1]["tool_calls"] = [{"type": "function", "function": {"name": "look", "arguments": {"at": 1}}}]
        return messages, tools, {"messages": messages, "tools": json.dumps(tools)}
    names = {"user": "human", "assistant": "gpt"}
    records = {
        "openai": {"messages": messages},
        "parts": {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]},
        "sharegpt": {"system": system, "conversations": [{"from": names[role], "value": text} for role, text in turns]},
        "alpaca": {"system": system, "history": pairs[:-1], "instruction": pairs[-1][0], "output": pairs[-1][1]},
    }
    return messages, None, records[form]


@settings(max_examples=100)
@given(KINDS, st.sampled_from(TEMPLATES), chats())
def test_a_chat_has_the_tokens_and_mask_of_transformers(write, runs, kind, template, chat):
    messages, tools, record = chat
    files, theirs = tokenizer_pair(kind, template)
    found = runs(open_data(write("a.jsonl", [record]), files, 1024).train)

    # Each reply is learned once, in the last version of the chat that still has it as the model wrote it.
    ends = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    if template == DROPS_REASONING:
        ends = [end for end in ends if end == len(messages) or "</think>" in messages[end - 1]["content"]]
    else:
        ends = ends[-1:]
    expected = []
    for done, end in zip([0, *ends], ends, strict=False):
        made = theirs.apply_chat_template(messages[:end], tools=tools, return_assistant_tokens_mask=True)
        start = 0
        if done:  # there, the turn before has lost its reasoning
            shortened = messages[done - 1] | {"content": messages[done - 1]["content"].split("</think>")[-1]}
            earlier = [*messages[: done - 1], shortened]
            start = len(theirs.apply_chat_template(earlier, tools=tools)["input_ids"])
        marked = [index for index, on in enumerate(made["assistant_masks"]) if on and index >= start]
        expected.append((made["input_ids"][: marked[-1] + 1], [made["input_ids"][index] for index in marked]))
    assert sorted(found) == sorted(expected)

    prompt = Tokenizer.from_files(files).encode_chat(messages[:-1], tools=tools)
    assert any(ids[: len(prompt)] == prompt for ids, _ in found)


def raw_ids(theirs, kind, text):
    return [1] * kind[1].startswith("<s>") + theirs(text, add_special_tokens=False)["input_ids"]


@settings(max_examples=60)
@given(
    KINDS, TEXTS, st.sampled_from([" {}", "\n{}", "{}"]), TEXTS, st.sampled_from(["", "<|im_start|>"]), st.booleans()
)
def test_a_completion_goes_on_from_its_prompt(kind, prompt, joint, completion, last, spelled_end):
    files, theirs = tokenizer_pair(kind)
    prompt += last
    completion = joint.format(completion)
    (run,) = Encoder.from_companions(files).completions([(prompt, completion + "</s>" * spelled_end)])
    start = raw_ids(theirs, kind, prompt)
    together = [*raw_ids(theirs, kind, prompt + completion), 2]
    assert run.tokens[~run.learned].tolist() == start
    assert theirs.decode(run.tokens.tolist()) == theirs.decode(together)
    if together[: len(start)] == start:  # otherwise a token spans the two, and inference will never send that
        assert run.tokens.tolist() == together


@given(KINDS, st.lists(TEXTS, min_size=8, max_size=12), st.booleans())
def test_a_document_is_encoded_as_a_whole_with_one_bos_and_one_end(write, monkeypatch, kind, lines, spelled):
    monkeypatch.setattr("looplm.data.documents.PIECE_CHARACTERS", 64)
    files, theirs = tokenizer_pair(kind)
    has_bos = kind[1].startswith("<s>")
    text = " ".join(lines)
    if spelled:
        text = "<s>" * has_bos + text + "</s>"
    ids = [token for token in theirs(text, add_special_tokens=False)["input_ids"] if token not in (1, 2)]
    (store,), _ = tokenised(write("a.jsonl", [{"text": text}] * 2), Encoder.from_companions(files))
    assert store.text.tolist() == ([1, *ids, 2] if has_bos else [2, *ids]) * 2


def test_a_prompt_that_spells_its_bos_gets_no_second():
    files, _ = tokenizer_pair(("bytes", "<s> $A", False))
    spelled, plain = Encoder.from_companions(files).completions([("<s>the", " heron"), ("the", " heron")])
    assert spelled.tokens.tolist() == plain.tokens.tolist()


TWO_TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "QARB", strict=True)]


def test_a_model_learns_to_stop_where_its_template_ends_no_turn(learned):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content + '\n' }}{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    assert learned([{"messages": TWO_TURNS}], template) == [("u:Q\na:A\nu:R\na:B|", "B|"), ("u:Q\na:A|", "A|")]


def test_a_reply_follows_the_prompt_that_inference_sends(learned):
    template = (  # as Mistral's: the system message goes into the last turn, if that is the user's
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }} [/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    assert learned([{"system": "S", "messages": TWO_TURNS}], template) == [
        ("[INST]Q [/INST]A|[INST]SR [/INST]B|", "B|"),
        ("[INST]SQ [/INST]A|", "A|"),
    ]


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_reasoning_is_learned_where_the_template_cuts_it_from_every_turn(learned, opening):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a:" + opening + "{% endif %}"
    )
    reply = "<think>so</think>A|"
    record = {"question": "Q", "answer": reply[:-1]}
    assert learned([record], template) == [(f"u:Q|a:{reply}", reply.removeprefix(opening))]


def test_reasoning_is_not_lost_in_silence_where_the_prompt_turns_thinking_off(learned):
    template = (
        "{% for m in messages %}{{ 'u:' if m.role == 'user' else 'a:</think>' }}{{ m.content.split('</think>')[-1] }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}a:</think>{% endif %}"
    )
    records = [{"question": "Q", "answer": f"<think>{reasoning}</think>A"} for reasoning in ("", "so")]
    with pytest.warns(LooplmWarning, match="line 2: reasoning is left out"):
        assert learned(records, template) == [("u:Q|a:</think>A|", "A|")] * 2
