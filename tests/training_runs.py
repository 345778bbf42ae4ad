"""For tests that stop a run, and compare it with another."""

import json
import signal

from looplm.train import Learner


def result(out):
    entries = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    files = {name: (out / name).read_bytes() for name in ("model.safetensors", "config.json", "tokenizer.json")}
    return files, [(entry["step"], entry["loss"]) for entry in entries]


def before_step(monkeypatch, number, action):
    calls, step = [], Learner.step

    def counted(self, *arguments):
        calls.append(None)
        if len(calls) == number:
            action(self)
        return step(self, *arguments)

    monkeypatch.setattr(Learner, "step", counted)
    return calls


def ctrl_c(_):
    signal.raise_signal(signal.SIGINT)
