"""GGUF files and adapters in a repo, with a hub of our own on this machine."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pytest
from gguf_support import rewritten
from hub_support import local_hub
from huggingface_hub import constants
from support import folder

import looplm
from looplm import LooplmError
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.translation import read_spec
from looplm.engine.stored import stored_files
from looplm.export import export
from looplm.llm.inventory import list_models, remove_model

pytestmark = pytest.mark.filterwarnings("ignore:this model has no tokenizer")
REPO = "someone/tiny-GGUF"
PLAIN = "someone/tiny"
COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repo, of `hub.files`. `hub.downloads` lists those that were asked for whole, and `hub.asked` every path."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            server.asked.append(path)
            headers = {"x-repo-commit": COMMIT}
            status = 200
            name = re.sub(r".*/resolve/[^/]+/", "", path)
            if path.startswith("/api/models/"):
                listed = [{"type": "file", "path": key, "size": len(x), "oid": key} for key, x in server.files.items()]
                is_list = "/tree/" in path or "/paths-info/" in path
                about = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": key} for key in server.files]}
                body = json.dumps(listed if is_list else about).encode()
            elif name in server.files:
                body = server.files[name]
                headers["etag"] = hashlib.sha256(name.encode() + body).hexdigest()
                if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                    status = 206
                    body = body[int(wanted[1]) : int(wanted[2]) + 1]
                elif self.command == "GET":
                    server.downloads.append(name)
            else:
                status = 404
                headers["x-error-code"] = "EntryNotFound"
                body = b""
            self.send_response(status)
            for key, value in (headers | {"content-length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with local_hub(Handler, tmp_path, monkeypatch) as server:
        server.files = {}
        server.downloads = []
        server.asked = []
        yield server


@pytest.fixture
def tiny(tmp_path):
    export(folder("nanbeige"), "gguf", tmp_path / "tiny.gguf")
    return tmp_path / "tiny.gguf"


def offer(hub, tiny, *names):
    hub.files |= dict.fromkeys(names, tiny.read_bytes())


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("", "tiny-Q4_K_M.gguf"),
        (":q8_0", "tiny.Q8_0.gguf"),
        (":F16", "tiny-f16.gguf"),
        (":tiny-Q4_K_S.gguf", "tiny-Q4_K_S.gguf"),
    ],
)
def test_only_the_chosen_file_is_downloaded(hub, tiny, tag, name):
    offer(hub, tiny, "tiny-Q4_K_M.gguf", "tiny-Q4_K_S.gguf", "tiny.Q8_0.gguf", "tiny-f16.gguf", "tiny-bf16.gguf")
    offer(hub, tiny, "mmproj-F16.gguf", "config.json")
    assert read_spec(REPO + tag) == read_spec(tiny)
    assert not hub.downloads
    assert open_source(REPO + tag).folder.name == name
    assert hub.downloads == [name]


def test_a_download_works_offline_and_is_listed_with_what_is_stored_for_it(hub, tiny, monkeypatch):
    offer(hub, tiny, "tiny-F32.gguf")
    looplm.LLM(REPO, quantize="int8")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source(REPO).spec == open_source(f"{REPO}:F32").spec
    with pytest.raises(LooplmError, match="HF_HUB_OFFLINE"):
        open_source(f"{REPO}:Q8_0")
    (entry,) = list_models()
    assert (entry.name, len(entry.stored)) == (REPO, 1)
    remove_model(entry)
    assert not stored_files()


def test_split_files_in_a_subfolder(hub, tiny, tmp_path):
    rewritten(tiny, tmp_path / "big-Q6_K.gguf", split_max_tensors=12)
    parts = {f"Q6_K/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("big-*"))}
    hub.files |= dict(list(parts.items())[:-1])
    with pytest.raises(LooplmError, match=f"{max(parts)} is missing"):
        open_source(f"{REPO}:Q6_K")
    hub.files |= parts
    assert open_source(f"{REPO}:Q6_K").read("embedding").equal(open_source(tiny).read("embedding"))


def test_refusals_name_the_choices_and_download_nothing(hub, tiny, tmp_path):
    offer(hub, tiny, "tiny-Q2_K.gguf")
    other = rewritten(tiny, tmp_path / "other.gguf", {"general.architecture": "gemma3"})
    offer(hub, other, "tiny-IQ4_XS.gguf")
    causes = {"": "several.*IQ4_XS, Q2_K", ":Q5_K": "no 'Q5_K'.*IQ4_XS, Q2_K", ":IQ4_XS": "architecture 'gemma3'"}
    for tag, cause in causes.items():
        with pytest.raises(LooplmError, match=cause):
            open_source(REPO + tag)
    assert not hub.downloads


def test_an_ordinary_repo_is_asked_for_its_config_and_nothing_else(hub):
    hub.files |= {path.name: path.read_bytes() for path in folder("nanbeige").iterdir()}
    read_spec(PLAIN)
    assert {path.rpartition("/")[2] for path in hub.asked} == {"config.json"}


@pytest.mark.parametrize(
    "config", [None, b"{}", (folder("ouro") / "config.json").read_bytes()], ids=["no", "bad", "ok"]
)
def test_a_repo_need_not_have_gguf_in_its_name(hub, tiny, config, monkeypatch):
    offer(hub, tiny, "tiny-Q8_0.gguf")
    hub.files |= {"config.json": config} if config else {}
    assert open_source(PLAIN).folder.name == "tiny-Q8_0.gguf"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_spec(PLAIN) == read_spec(tiny)


def test_a_cached_adapter_asks_for_no_file_that_the_cache_lacks(hub):
    """Without a network, the client would try for half a minute."""
    config = {"peft_type": "LORA", "base_model_name_or_path": str(folder("nanbeige"))}
    hub.files["adapter_config.json"] = json.dumps(config).encode()
    for _ in range(2):
        hub.asked.clear()
        assert read_spec(PLAIN) == read_spec(folder("nanbeige"))
    assert {path.rpartition("/")[2] for path in hub.asked} == {"adapter_config.json"}
