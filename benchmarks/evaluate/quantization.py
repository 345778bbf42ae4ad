"""KL from float32 of looplm's int8 and int4, and of llama.cpp's Q8_0 and Q4_0, with the same bits in every matrix.

python -m benchmarks quantization TEXT_FILE [MODEL...]
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import looplm
from benchmarks.peers.llama_cpp_logits import modelled_logits, real_logits
from benchmarks.standins.grow import FIXTURES
from looplm.checkpoint.opening import open_source
from looplm.evaluate.measurement import mean_interval
from looplm.export.gguf_architectures import refusal
from looplm.tune.calibration import calibrate
from looplm.tune.predictions import divergences, log_probabilities
from looplm.tune.texts import own_texts
from looplm.tune.tuning import CALIBRATION_TOKENS

MODELS = [str(FIXTURES / "trained-ouro"), str(FIXTURES / "trained-nanbeige"), "HuggingFaceTB/SmolLM2-135M-Instruct"]
ROW_TOKENS = 128


def compare(name: str, text: str, tokens: int, work: Path) -> None:
    source = open_source(name)
    model = looplm.load(name)
    ids = source.tokenizer.encode(text)
    count = tokens // ROW_TOKENS
    starts = range(0, len(ids), len(ids) // (count + 1))[1 : count + 1]
    rows = [ids[start : start + ROW_TOKENS + 1] for start in starts]
    with torch.no_grad():
        exact = torch.cat([model(torch.tensor([row[:-1]])).logits[0] for row in rows])
    # As `looplm tune` does it: on the model's own text, and so not on what is scored.
    own_rows = own_texts(model.spec, source.tokenizer, 64).rows
    calibrate(source, own_rows, True, CALIBRATION_TOKENS, torch.get_num_threads())

    def line(label: str, logits: torch.Tensor, peer: torch.Tensor | None = None) -> torch.Tensor:
        kl = divergences(exact, logits)
        figures = f"KL {kl.mean():.6f}, same top token {(logits.argmax(1) == exact.argmax(1)).double().mean():.1%}"
        if peer is not None:  # on the same tokens, so most of the noise cancels
            low, high = (1 + change / peer.mean() for change in mean_interval((kl - peer).numpy()))
            figures += f", {kl.mean() / peer.mean():.2f}x the peer's ({low:.2f}-{high:.2f})"
        print(f"{Path(name).name}: {label}: {figures}", flush=True)
        return kl

    for ours, kind in (("int8", "Q8_0"), ("int4", "Q4_0")):
        if refusal(model.spec):
            peer = line(f"{kind}, modelled", modelled_logits(model, kind, rows))
        else:
            peer = line(kind, real_logits(model, kind, rows, work))
            if source.folder.resolve().is_relative_to(FIXTURES):
                line(f"{kind}, modelled", modelled_logits(model, kind, rows), peer)
            if kind == "Q4_0":
                line("Q4_0 with llama.cpp's larger head", real_logits(model, kind, rows, work, mixed=True), peer)
        for quantize in (ours, f"{ours}-calibrated"):
            llm = looplm.LLM(name, quantize=quantize, device="cpu", store_quantized=False)
            prompts = [row[:1] for row in rows]
            answers = [row[1:] for row in rows]
            line(quantize, log_probabilities(llm, prompts, answers, [llm.spec.loops])[0], peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=2560)
    arguments = parser.parse_args()
    for name in arguments.models:
        with TemporaryDirectory() as work:
            os.environ["LOOPLM_CACHE"] = work  # the user's own calibration stays as it is
            compare(name, arguments.text.read_text(encoding="utf-8-sig"), arguments.tokens, Path(work))
