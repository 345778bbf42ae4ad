"""Peers that are programs, which the user builds: llama.cpp's `llama-server`, and ik_llama.cpp's `llama-bench`."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from benchmarks.serve.client import Server

_SAMPLED = {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True, "cache_prompt": False}
# Flash attention slows decoding on a CPU, and mapped weights could have been evicted during a rival's turn.
_SERVER_SETTINGS = ("--parallel", 1, "--ctx-size", 512, "--flash-attn", "off", "--load-mode", "none", "--fit", "off")


def llama_timings(program: Path, options: list, threads: int, prompt: list[int], tokens: int, seed: int) -> dict:
    """The server's own account of one answer: `predicted_n`, `predicted_ms`, `draft_n`, `draft_n_accepted`."""
    with _llama_server(program, [*options, "--threads", threads, *_SERVER_SETTINGS]) as server:
        status, answer = server.call("/completion", _SAMPLED | {"prompt": prompt, "n_predict": tokens, "seed": seed})
    if status != 200:
        raise RuntimeError(f"llama-server answered {answer}")
    return answer["timings"]


@contextmanager
def _llama_server(program: Path, options: list) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        host, port = unused.getsockname()
    command = map(str, [program, "--host", host, "--port", port, *options])
    with TemporaryFile("w+") as log, subprocess.Popen(list(command), stdout=log, stderr=log) as process:
        try:
            server = Server(process, f"http://{host}:{port}")
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"llama-server ended with status {process.returncode}:\n{log.read()}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def _is_ready(server: Server) -> bool:
    with suppress(ConnectionError):
        return server.call("/health")[0] == 200
    return False


def ik_speed(program: Path, model: Path, threads: int, tokens: int = 0, prompt_tokens: int = 0) -> float:
    """Of decoding or of prefill. It starts from an empty context and does not sample, which favours the peer."""
    options = ["-m", model, "-t", threads, "-p", prompt_tokens, "-n", tokens, "-r", 1, "-mmp", 0, "-o", "json"]
    options += ["-rtr", 1]  # it repacks the weights as it loads them
    done = subprocess.run([program, *map(str, options)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama-bench ended with status {done.returncode}:\n{done.stderr}")
    (result,) = json.loads(done.stdout)
    return result["avg_ts"]
