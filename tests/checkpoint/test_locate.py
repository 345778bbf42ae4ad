"""A MODEL that is no folder: what the user is told, with a hub of our own on this machine."""

from http.server import BaseHTTPRequestHandler

import pytest
from hub_support import local_hub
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

    with local_hub(Handler, tmp_path, monkeypatch) as server:
        server.asked = []
        server.status = 404
        yield server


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


def test_a_timeout_of_decades_is_no_obstacle(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    with pytest.raises(looplm.LooplmError, match="no such model"):
        read_spec("someone/a-model")


def test_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(looplm.LooplmError, match="HF_HUB_OFFLINE"):
        read_spec("someone/a-model")


def test_only_a_missing_config_is_a_reason_to_look_for_an_adapter(hub):
    hub.status = 403
    with pytest.raises(looplm.LooplmError):
        read_spec("someone/a-model")
    assert not any("adapter" in path for path in hub.asked)
