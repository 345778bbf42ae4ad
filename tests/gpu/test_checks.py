"""A card's checks pass on the real kernels, and fail on kernels that are broken on purpose."""

import importlib
import math
from types import SimpleNamespace

import pytest
import torch

import looplm
from looplm.ops import reference
from looplm.ops.checks import cards, child, libraries, runner

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = "looplm.ops.checks.triton_kernels"
CHECKS = dict.fromkeys(cards.triton_checks(4, "residual") + cards.triton_checks(8, "int8") + cards.triton_checks(16))


def fault(check):
    return child.run(check.function, [DEVICE, *check.arguments])[0]


@pytest.mark.triton
@pytest.mark.parametrize("check", CHECKS, ids=lambda c: c.title)
def test_the_kernels_pass(check):
    pytest.importorskip("triton")
    assert fault(check) is None


class Spoiled:
    """A kernel whose first argument, its result, is changed after each launch."""

    def __init__(self, kernel, spoil):
        self.kernel = kernel
        self.spoil = spoil

    def __getitem__(self, grid):
        def launch(out, *arguments, **options):
            self.kernel[grid](out, *arguments, **options)
            self.spoil(out)

        return launch


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kernel", "spoil", "check", "arguments", "cause"),
    [
        ("linear._multiply", lambda out: out[:, -1].zero_(), "linear", (4,), "differs from the reference"),
        ("linear._multiply", lambda out: out.mul_(1 + 1e-6 * len(out)), "linear", (16,), "depends on the other rows"),
        ("linear._multiply", lambda out: out[0].zero_(), "experts", (8,), "differs"),
        ("rowwise._reduce", lambda out: out.mul_(1.01), "rowwise", (), "differs"),
        ("rowwise._swiglu", lambda out: out[0, :1].fill_(math.nan), "rowwise", (), "nan"),
        ("cache_write._write", lambda out: out.neg_(), "attention", (), "differs"),
        ("long_prompts._gather", lambda out: out[:128].zero_(), "long_prompts", (), "differs"),
        ("records._unmix", lambda out: out.mul_(1.5), "lossy_cache", ("residual",), "differs"),
        ("delta_rule._recur", lambda out: out[2:3].mul_(2), "delta_rule", (), "differs"),
        ("sampling._sample", lambda out: out[3:4, :1].copy_(out[3:4, 1:2]), "sampling", (), "other tokens"),
    ],
)
def test_a_broken_kernel_fails(kernel, spoil, check, arguments, cause, monkeypatch):
    pytest.importorskip("triton")
    file, name = kernel.split(".")
    module = importlib.import_module(f"looplm.ops.cuda.{file}")
    monkeypatch.setattr(module, name, Spoiled(getattr(module, name), spoil))
    assert cause in fault(runner.Check("", f"{KERNELS}:{check}", arguments))


def test_pytorchs_operations_pass_in_both_precisions_and_a_wrong_gradient_fails(monkeypatch):
    monkeypatch.setattr(libraries, "_dtypes", lambda _: [torch.float32, torch.bfloat16])
    assert fault(cards.PYTORCH) is fault(cards.GROUPED_PRODUCTS) is None
    swiglu = reference.swiglu

    def without_gradient_in_bfloat16(x):
        return swiglu(x.detach() + 0 * x if x.dtype == torch.bfloat16 else x)

    monkeypatch.setattr(reference, "swiglu", without_gradient_in_bfloat16)
    assert "differs from the reference" in fault(cards.PYTORCH)
    monkeypatch.setattr(reference, "grouped_products", lambda x, weights, ends: x @ weights[0].T)
    assert "differs from the reference" in fault(cards.GROUPED_PRODUCTS)


def test_flash_linear_attention_passes_unless_it_forgets_the_decay(monkeypatch):
    """Without a card, the library's own plain recurrence stands in for its kernel."""
    library = pytest.importorskip("fla.ops.gated_delta_rule")
    kernel = library.naive_recurrent_gated_delta_rule if DEVICE == "cpu" else library.chunk_gated_delta_rule
    monkeypatch.setitem(vars(reference), "chunk_gated_delta_rule", kernel)
    assert fault(cards.FLA) is None
    monkeypatch.setattr(reference, "chunk_gated_delta_rule", lambda *qkv, g, beta: kernel(*qkv, g=0 * g, beta=beta))
    assert "differs from the reference" in fault(cards.FLA)


def test_a_library_that_fails_is_replaced_with_one_warning(monkeypatch):
    monkeypatch.setattr(cards, "card_fault", lambda *_: "its check failed")
    monkeypatch.setattr(reference, "find_spec", lambda _: "installed")
    with pytest.warns(looplm.LooplmWarning, match="plain PyTorch operations") as said:
        assert not any(reference.uses_fla(torch.device("cuda", 99), torch.bfloat16) for _ in range(2))
    assert len(said) == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="it needs a card that is not really there")
def test_a_card_that_cannot_compute_leaves_a_working_model_on_the_cpu(monkeypatch):
    """Only this process believes in the card, so the real check meets a real error."""
    monkeypatch.setattr(runner, "_results", {})
    card = SimpleNamespace(name="Made-up card", uuid=1)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_properties": card}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.warns(looplm.LooplmWarning, match="on the CPU, since on Made-up card, the check of PyTorch's op"):
        model = looplm.load("demo")
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.triton
def test_tritons_cache_forgets_damaged_kernels_and_does_without_its_folder(tmp_path, monkeypatch):
    cache = pytest.importorskip("looplm.ops.cuda.compile_cache").CheckedCache

    def stored():
        manager = cache("key")
        group = {"kernel.cubin": manager.put(b"code", "kernel.cubin")}
        manager.put_group("kernel.json", group)
        assert cache("key").get_group("kernel.json") == group

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for name, damage in [("kernel.cubin", b"cod"), ("__grp__kernel.json", b"7"), ("kernel.json.sha256", b"")]:
        stored()
        (tmp_path / "triton" / "key" / name).write_bytes(damage)
        assert cache("key").get_group("kernel.json") is None
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton" / "key" / "kernel.cubin"))
    stored()
