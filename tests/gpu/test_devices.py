"""Choosing a device, and running out of its memory, with a made-up card. The meta device stands in for its tensors."""

import warnings
from collections import Counter

import pytest
import torch
from support import lively, random_ids
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import looplm
from looplm.data import Batch
from looplm.model.network import Network
from looplm.ops import devices
from looplm.train import Learner, methods, train
from looplm.train.muon import Muon
from looplm.train.objective import NextToken
from looplm.train.ranks import joined
from looplm.train.unroll import Unrolling

NO_MEMORY = torch.OutOfMemoryError(
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 7.79 GiB of which 512.00 MiB is free"
)


@pytest.fixture
def card(monkeypatch):
    """It has 3 GB free, and the machine 10. `open_backend` gives the device that it chose."""
    for name, value in {"is_available": True, "device_count": 1, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "can_compile", lambda _: True)
    monkeypatch.setattr(devices, "card_fault", lambda *_: None)
    monkeypatch.setattr(devices, "available_memory", lambda: 10e9)
    monkeypatch.setattr(devices, "free_memory", lambda device: 3e9 if device.type == "cuda" else 10e9)
    monkeypatch.setattr(devices, "_backend", lambda device, _: device.type)


def test_auto_takes_the_card_unless_the_model_fits_only_the_machine(card):
    assert devices.open_backend("auto", 1, False, int(1e9), 16) == "cuda"
    shortage = r"needs 4\.0 GB of memory on cuda, and 3\.0 GB is free; with quantize int8 it needs 2\.1 GB"
    with pytest.warns(looplm.LooplmWarning, match=f"running on the CPU, since the model {shortage}"):
        assert devices.open_backend("auto", 1, False, int(2e9), 16) == "cpu"
    with pytest.raises(looplm.LooplmError, match=f"{shortage}; it fits on device cpu"):
        devices.open_backend("cuda", 1, False, int(2e9), 16)
    with pytest.raises(looplm.LooplmError, match=r"needs 16\.0 GB .* with quantize int4 it needs 2\.2 GB$"):
        devices.open_backend("auto", 1, False, int(4e9), 32)


def test_an_old_card_trains_but_does_not_generate(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert devices.pick_device("auto").type == "cuda"
    with pytest.warns(looplm.LooplmWarning, match="from Ampere on"):
        assert devices.open_backend("auto", 1, False) == "cpu"
    with pytest.raises(looplm.LooplmError, match="from Ampere on"):
        devices.open_backend("cuda:0", 1, False)


def failing(monkeypatch, title):
    def fault(_, checks):
        return "its check failed" if any(title in check.title for check in checks) else None

    monkeypatch.setattr(devices, "card_fault", fault)


def test_a_card_that_pytorch_cannot_run_is_passed_over_in_one_line_or_refused(card, monkeypatch):
    failing(monkeypatch, "PyTorch's operations")
    for choose in (
        lambda name: devices.pick_device(name).type,
        lambda name: devices.place_model(name, 1, {}).type,
        lambda name: devices.open_backend(name, 1, False),
    ):
        with pytest.warns(looplm.LooplmWarning, match="running on the CPU, since its check failed") as said:
            assert choose("auto") == "cpu"
        assert len(said) == 1
        with pytest.raises(looplm.LooplmError, match="its check failed; use device cpu"):
            choose("cuda")


def test_a_wrong_kernel_costs_the_card_only_where_it_would_run(card, monkeypatch):
    failing(monkeypatch, "4-bit linear")
    assert devices.pick_device("auto").type == devices.open_backend("auto", 1, True, bits=8) == "cuda"
    with pytest.warns(looplm.LooplmWarning, match="running on the CPU"):
        assert devices.open_backend("auto", 1, True, bits=4) == "cpu"


def test_on_a_mac_the_engine_takes_mps_only_when_asked(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [devices.open_backend(name, 1, False) for name in ("auto", "MPS")] == ["cpu", "mps"]
    assert devices.pick_device("auto").type == "mps"


def test_ranks_do_not_share_a_card(card, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name, cause in [("cuda:0", "cannot share device cuda:0"), ("auto", "cuda:1 is not there")]:
        with pytest.raises(looplm.LooplmError, match=cause), joined(name):
            pass


def test_running_out_of_memory_gives_one_line_with_the_size_and_an_option(tmp_path, monkeypatch):
    def fail(*_):
        raise NO_MEMORY

    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 6_000_000_000)
    sizes = r"^the GPU is out of memory: this needs at least 8\.1 GB, and can have 6\.5 GB; "
    llm = looplm.LLM("demo", device="cpu")
    with monkeypatch.context() as patch, pytest.raises(looplm.LooplmError, match=sizes + "a smaller cache_bytes"):
        patch.setattr(llm.engine.backend, "allocate", fail)
        llm.generate("Once")
    assert llm.generate("Once", max_tokens=2, ignore_eos=True)[0].finish_reason == "length"
    monkeypatch.setattr(Learner, "step", fail)
    with pytest.raises(looplm.LooplmError, match=sizes + "--micro-batch 4 "):
        train("demo", tmp_path / "run", data="task:parity", batch=8, context=128, device="cpu", quiet=True)


def test_a_model_takes_tensors_from_any_device_and_answers_there(monkeypatch):
    model, ids, seen = lively("huginn"), random_ids(2, 5), []
    output = model(ids, 2, keep_states=True)

    def forward(_, input_ids, loops, **options):
        seen.extend(each.device.type for each in (input_ids, options["attention_mask"]))
        return output

    monkeypatch.setattr(Network, "forward", forward)
    answer = model.to("meta")(ids, 2, attention_mask=torch.ones_like(ids))
    assert seen == ["meta", "meta"] and answer.logits.equal(output.logits)
    monkeypatch.setattr("looplm.checkpoint.model._moved", lambda values, device: seen.append(device.type) or values)
    model(ids, 2, attention_mask=ids)
    assert seen[-1] == "cpu"


class AsOnACard(TorchDispatchMode):
    """Refuses a host tensor among the device's, and counts the calls that would make the host wait."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        name = function.overloadpacket.__name__
        assert name == "copy_" or len({each.device for each in tensors if each.ndim}) <= 1, function
        if name == "nonzero" or (name.startswith("index") and any(each.dtype == torch.bool for each in tensors)):
            self.waits[name] += 1
            return tensors[0].new_empty(tensors[0].numel(), tensors[0].ndim, dtype=torch.long)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", looplm.TEXT_PRESETS)
def test_a_micro_batch_stays_on_its_device_and_waits_once(name):
    """Skipping would also wait once a loop, to learn how many tokens are left."""
    model, ids = looplm.build(name, loops=2 - (name == "vanilla")).to("meta").train(), random_ids(2, 8).to("meta")
    learner = Learner(model, dtype=torch.bfloat16)
    objective = NextToken(methods.own_method(model.spec), Unrolling(model.spec.loops, skip=False))
    with warnings.catch_warnings(action="ignore"), learner._working_copies(), AsOnACard() as card:
        learner._score(objective, (0, Batch(ids, ids, ids, ids > 0)), {}).backward()
    assert card.waits == {"nonzero": 1}


def test_muon_steps_matrices_of_one_shape_together(monkeypatch):
    results = []
    for count in (1, 2):
        monkeypatch.setattr("looplm.train.muon._together", lambda _, count=count: count)
        torch.manual_seed(0)
        matrices = [torch.randn(shape) for shape in [(6, 4), (2, 4, 6), (6, 4), (6, 4), (2, 4, 6), (1, 4)]]
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        optimizer = Muon(matrices, torch.float32)
        optimizer.param_groups[0].update(lr=0.1, weight_decay=0.1)
        optimizer.step()
        results.append(matrices)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
