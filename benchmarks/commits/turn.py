"""One turn of one commit. It runs on that commit's source, and so uses only public names.

It prints its speeds, in tokens a second, and a digest of all that it generated.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple
from urllib.request import Request, urlopen

import looplm
lazy from looplm.rl import reinforce
lazy from looplm.train import train

SAMPLED = {"temperature": 0.7, "top_k": 0, "top_p": 1, "ignore_eos": True}
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
WORDS = TEXT.split()


class Size(NamedTuple):
    tokens: int  # of an answer
    steps: int  # of training
    repeats: int


FULL = Size(tokens=128, steps=12, repeats=3)
TRIAL = Size(tokens=4, steps=3, repeats=1)


def prompts(count: int, seed: int) -> list[str]:
    starts = range(7 * seed, 7 * seed + 11 * count, 11)
    return [" ".join(WORDS[start % 1400 : start % 1400 + 8]) for start in starts]


def batches(seed: int, size: Size) -> tuple[dict, object]:
    llm = looplm.LLM("demo", device="cpu")
    llm.generate(prompts(4, 99), max_tokens=64, seed=0, **SAMPLED)
    speeds = {}
    written = []
    for requests, repeats in ((1, 3 * size.repeats), (8, size.repeats), (64, size.repeats)):
        seconds = []
        for repeat in range(repeats):
            asked = prompts(requests, 20 * seed + repeat)
            began = perf_counter()
            results = llm.generate(asked, max_tokens=size.tokens, seed=seed, **SAMPLED)
            seconds.append(perf_counter() - began)
            written.append([result.token_ids for result in results])
        speeds[f"`demo`, {requests} at once"] = requests * size.tokens / median(seconds)
    return speeds, written


def presets(seed: int, size: Size) -> tuple[dict, object]:
    """Only for the bits: every design, with its log probabilities."""
    written = []
    for name in looplm.TEXT_PRESETS:
        model = looplm.build(name, seed)
        for quantize in (None, "int8"):
            llm = looplm.LLM(model, quantize=quantize, device="cpu")
            results = llm.generate([[1, 2, 3] * 50, [9]], max_tokens=size.tokens // 4, seed=seed, logprobs=3, **SAMPLED)
            written.append([(result.token_ids, result.loops, result.logprobs) for result in results])
    return {}, written


def large(seed: int, size: Size, name: str, folder: str, quantize: str) -> tuple[dict, object]:
    began = perf_counter()
    llm = looplm.LLM(folder, quantize=quantize, device="cpu")
    loading_seconds = perf_counter() - began
    question = [{"role": "user", "content": f"What does this mean? {prompts(1, 30 * seed + 40)[0]}"}]
    answer = llm.chat(question, max_tokens=size.tokens, seed=seed, **SAMPLED)
    (long,) = llm.generate([list(islice(cycle(answer.token_ids), 2 * size.tokens))], max_tokens=1, seed=seed)
    speeds = {
        f"{name}, {quantize}, decoding": answer.tokens_per_second,
        f"{name}, {quantize}, prefill": long.prompt_tokens / long.stats.prefill_seconds,
        f"{name}, {quantize}, loads a minute": 60 / loading_seconds,
    }
    return speeds, [answer.token_ids, long.token_ids]


def serving(seed: int, size: Size) -> tuple[dict, object]:
    command = [sys.executable, "-m", "looplm", "serve", "demo", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        url = server.stdout.readline().strip()

        def streamed(prompt: str) -> str:
            body = json.dumps({"prompt": prompt, "max_tokens": size.tokens, "seed": seed, "stream": True} | SAMPLED)
            with urlopen(
                Request(f"{url}/v1/completions", body.encode(), {"Content-Type": "application/json"})
            ) as reply:
                return reply.read().decode()

        speeds = {}
        written = []
        try:
            for clients, requests in ((1, 4 * size.repeats), (8, 16 * size.repeats), (64, 64 * size.repeats)):
                with ThreadPoolExecutor(clients) as pool:
                    began = perf_counter()
                    replies = list(pool.map(streamed, prompts(requests, seed + clients)))
                speeds[f"`demo` served, {clients} at once"] = requests * size.tokens / (perf_counter() - began)
                written.append([_text_of(reply) for reply in replies])
        finally:
            server.kill()
    return speeds, written


def _text_of(reply: str) -> str:
    events = [json.loads(line.removeprefix("data: ")) for line in reply.splitlines() if line.startswith("data: {")]
    return "".join(event["choices"][0]["text"] for event in events)


def training(seed: int, size: Size) -> tuple[dict, object]:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "text.txt")
        data.write_text(TEXT)
        settings = {"batch": 8, "context": 256, "seed": seed, "device": "cpu"}
        train("demo", Path(folder, "run"), data=str(data), steps=size.steps, **settings)
        log = _log(Path(folder, "run"))
    return {"Training `demo`": median(entry["tokens_per_second"] for entry in log[2:])}, None


def reinforcing(seed: int, size: Size) -> tuple[dict, object]:
    with tempfile.TemporaryDirectory() as folder:
        model = looplm.build("vanilla", size=2, loops=2, vocab_size=4096)
        model.companions = looplm.load("demo", device="cpu").companions
        model.save(Path(folder, "model"))
        task = Path(folder, "prompts.jsonl")
        task.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(120, seed)))
        settings = {"steps": size.steps, "batch": 32, "group": 8, "max_tokens": 16, "chat": False, "device": "cpu"}
        reinforce(Path(folder, "model"), Path(folder, "run"), task=task, reward=_reward, quiet=True, **settings)
        log = _log(Path(folder, "run"))[1:]
    speeds = {
        "RL at width 128, sampling": median(entry["tokens"] / entry["sampling_seconds"] for entry in log),
        "RL at width 128, whole steps": median(entry["tokens"] / entry["seconds"] for entry in log),
    }
    return speeds, None


def _reward(_: dict, response: str) -> float:
    return zlib.crc32(response.encode()) / 2**32


def _log(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    work = globals()[job.pop("work")]
    size = TRIAL if job.pop("is_trial") else FULL
    speeds, written = work(size=size, **job)
    digest = None if written is None else hashlib.sha256(repr(written).encode()).hexdigest()
    print(json.dumps({"speeds": speeds, "digest": digest}))
