"""A MODEL that is no folder: what the user is told, with a hub of our own on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import looplm
from looplm.checkpoint.translation import read_spec


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It answers everything with `hub.status`, and lists the paths in `hub.asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            self.send_response(server.status)
            self.send_header("content-length", "0")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.status = 404
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


@pytest.mark.parametrize("slip", ["models/ouor", "models/Ouro1", "./models/our"])
def test_a_slip_in_a_path_is_named_and_never_sent_to_the_hub(hub, tmp_path, slip):
    (tmp_path / "models/ouro").mkdir(parents=True)
    (tmp_path / "models/ouro/config.json").touch()
    with pytest.raises(looplm.LooplmError, match=r"did you mean models.ouro\?"):
        read_spec(slip)
    assert not hub.asked


@pytest.mark.parametrize(("status", "cause"), [(401, "private"), (403, "refuses access"), (404, "no such model")])
def test_the_hubs_answer_is_not_blamed_on_the_connection(hub, status, cause):
    hub.status = status
    with pytest.raises(looplm.LooplmError, match=cause) as caught:
        read_spec("someone/a-model")
    assert hub.asked
    assert "connection" not in str(caught.value)


def test_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(looplm.LooplmError, match="HF_HUB_OFFLINE"):
        read_spec("someone/a-model")
