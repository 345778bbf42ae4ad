import json
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.text import TOKENIZER_FILES, Tokenizer
from looplm.util.errors import LooplmError

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
CHAT = [{"role": "user", "content": "ab"}]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.text(max_size=6) | st.sampled_from([" ", "ab", "<|im_end|>", "<think>"])).map("".join))
def test_encode_and_decode_match_transformers(pair, text):
    ids = pair.ours.encode(text)
    assert ids == pair.oracle(text).input_ids
    assert pair.ours.decode(ids) == pair.oracle.decode(ids)


def test_folder_without_tokenizer(tmp_path):
    assert Tokenizer.from_folder(tmp_path) is None


def test_files_in_memory(make_folder):
    folder = make_folder()
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert Tokenizer.from_files(files).encode_chat(CHAT) == Tokenizer.from_folder(folder).encode_chat(CHAT)
    assert Tokenizer.from_files({"generation_config.json": b"{}"}) is None
    with pytest.raises(LooplmError, match=r"cannot read tokenizer\.json"):
        Tokenizer.from_files({"tokenizer.json": b"{"})


def test_tokenizer_json_is_enough(make_folder):
    folder = make_folder()
    (folder / "tokenizer_config.json").unlink()
    tokenizer = Tokenizer.from_folder(folder)
    assert tokenizer.eos_ids == frozenset()
    assert tokenizer.decode(tokenizer.encode("ab")) == "<|im_start|> ab"


def test_stored_truncation_padding_and_appended_eos_never_apply(make_folder):
    folder = make_folder()
    texts = ["", "a", "a long prompt", "typed <|im_end|>"]
    expected = list(map(Tokenizer.from_folder(folder).encode, texts))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=40)
    specials = [(token, backend.token_to_id(token)) for token in ("<|im_start|>", "<|endoftext|>")]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A <|endoftext|>", None, specials)
    backend.save(str(folder / "tokenizer.json"))
    assert list(map(Tokenizer.from_folder(folder).encode, texts)) == expected


@pytest.mark.parametrize("layout", ["byte-level", "first"])
@pytest.mark.parametrize(
    ("config", "token_map"),
    [
        ({"add_bos_token": True, "add_eos_token": True}, {}),
        ({"add_bos_token": False}, {}),
        ({"added_tokens_decoder": {"9000": {"content": "<new>", "special": True, "lstrip": True}}}, {}),
        ({"added_tokens_decoder": {"2": {"content": "<|im_end|>", "special": True, "rstrip": True}}}, {}),
        ({"eos_token": {"__type": "AddedToken", "content": "<|endoftext|>"}, "pad_token": None}, {}),
        ({"additional_special_tokens": ["<new>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<new>"}}, {}),
        ({}, {"eos_token": {"content": "<|endoftext|>", "lstrip": False}, "additional_special_tokens": ["<new>"]}),
        ({"added_tokens_decoder": {}}, {"eos_token": "<|endoftext|>"}),
    ],
)
def test_config_has_the_effect_it_has_in_transformers(make_folder, load_pair, layout, config, token_map):
    folder = make_folder(layout, **config)
    (folder / "special_tokens_map.json").write_text(json.dumps(token_map))
    ours, oracle = load_pair(folder)
    text = "a <new> b <|im_end|> c"
    assert ours.encode(text) == oracle(text).input_ids
    assert ours.eos_ids == {oracle.eos_token_id}


def test_files_saved_on_windows(make_folder):
    folder = make_folder()
    (folder / "special_tokens_map.json").write_text('{\n"eos_token": "<|endoftext|>"\n}')
    (folder / "chat_template.jinja").write_text("a\n{{ messages[0].content }}\n{{ eos_token }}\n")
    expected = Tokenizer.from_folder(folder).encode_chat(CHAT)
    for path in (folder / name for name in TOKENIZER_FILES):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert Tokenizer.from_folder(folder).encode_chat(CHAT) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [(name, LFS_POINTER) for name in TOKENIZER_FILES]
    + [(name, content) for name in TOKENIZER_FILES if name.endswith(".json") for content in ("", '{"a": [', "[]")]
    + [("tokenizer_config.json", f'{{"{key}": [1]}}') for key in ("added_tokens_decoder", "chat_template")],
)
def test_damaged_file_is_named_in_one_line(make_folder, name, content):
    folder = make_folder()
    (folder / name).write_text(content)
    with pytest.raises(LooplmError, match=rf"\A.*{name}.*\Z"):
        Tokenizer.from_folder(folder)


def test_lone_surrogate(pair):
    with pytest.raises(LooplmError, match="D83D"):
        pair.ours.encode("a\ud83d")
    with pytest.raises(LooplmError, match="D83D"):
        pair.ours.encode_chat([{"role": "user", "content": "a\ud83d"}])


def test_import_is_light():
    code = "import sys, looplm.text; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
