import gc
import importlib
import os
import signal
import tempfile

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import HealthCheck, settings

from looplm.util.hub import limit_timeouts

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPLM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def llama_cpp():
    """In CI its absence is a failure."""
    return importlib.import_module("llama_cpp") if os.environ.get("CI") else pytest.importorskip("llama_cpp")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # tests press Ctrl-C, which a background job ignores
    cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # for fixtures that outlast `private_cache`
    config.add_cleanup(cache.cleanup)
    os.environ["LOOPLM_CACHE"] = cache.name
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # the tensors are tiny, and test processes would spin against each other
    os.environ["OMP_NUM_THREADS"] = "1"  # so would the processes that they start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests/gpu sees a GPU. The others are about the CPU's kernels, and the default device would take a card."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.parent.name != "gpu":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            for kind in (torch.cuda, torch.mps):
                if kind.is_available():
                    patch.setattr(kind, "is_available", lambda: False)
        return (yield)


def pytest_collection_finish(session):
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)  # or Triton would report leaks at exit


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hide what outlives a file of tests from the collector, or each `LLM.close` would sweep all the imports."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub"):
        limit_timeouts()
        try:
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
        except OSError as error:
            pytest.skip(f"Hugging Face cannot be reached: {error}")
