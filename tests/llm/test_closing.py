"""`close` gives back all that an LLM holds, whatever its caller has kept."""

import gc
import threading
import weakref

import pytest
from support import folder

import looplm
from looplm.llm.keywords import ChatKeywords, GenerateKeywords
from looplm.llm.options import ChatOptions, Options


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["trained-ouro", "trained-nanbeige"])
def test_the_weights_the_cache_and_the_threads_go_at_once(name, no_automatic_collection):
    threads_before = set(threading.enumerate())
    with looplm.LLM(folder(name), threads=2) as llm:
        workers = set(threading.enumerate()) - threads_before
        held = [weakref.ref(each) for each in (llm.engine.runner, llm.engine.cache, llm._loaded.network)]
        kept = llm.prepare("Once", max_tokens=4, ignore_eos=True)
        llm.complete([kept])
        stream = llm.stream("Once", max_tokens=50, ignore_eos=True)
        next(stream)
    assert [each() for each in held] == [None, None, None]
    assert [worker.is_alive() for worker in workers] == [False]
    assert len(kept.result.token_ids) == 4
    with pytest.raises(looplm.LooplmError, match="closed"):
        list(stream)


def test_a_stream_that_is_dropped_at_exit_leaves_the_engine_alone(monkeypatch):
    """Python has by then emptied some of the engine's modules."""
    monkeypatch.setattr("sys.is_finalizing", lambda: True)
    llm = looplm.LLM(folder("ouro"))
    stream = llm.stream([1], max_tokens=50, ignore_eos=True)
    next(stream)
    stream.close()
    assert not llm.engine.is_idle


def test_a_closed_llm_says_so():
    llm = looplm.LLM(folder("ouro"))
    prepared = llm.prepare([1])
    llm.close()
    llm.close()
    for use in (lambda: llm.generate([1]), lambda: llm.complete([prepared]), lambda: llm.update(print)):
        with pytest.raises(looplm.LooplmError, match="closed"):
            use()


@pytest.mark.parametrize(("keywords", "options"), [(GenerateKeywords, Options), (ChatKeywords, ChatOptions)])
def test_an_editor_is_offered_every_option_and_no_other(keywords, options):
    assert keywords.__optional_keys__ == set(options.model_fields)
