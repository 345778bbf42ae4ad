"""Each side's turn on one model: looplm with and without a drafter, an earlier release, and the peers."""

from argparse import Namespace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

from benchmarks.commits.checkouts import checkout_of, this_checkout
from benchmarks.drafters import rows
from benchmarks.peers.programs import ik_speed, llama_timings
from benchmarks.peers.random_gguf import dspark_gguf, model_gguf, nearest, unrolled
from benchmarks.prompts import PROMPTS, PROSE, QUESTIONS, encoded
from benchmarks.standins import drafters
from benchmarks.standins.grow import grown
from looplm.checkpoint.opening import open_source
from looplm.export import export

GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
PEER_PROMPT_TOKENS = 16  # on random weights; a peer takes seconds to read a whole one, and gains from a short one
PEER_TOKENS = 24  # enough where each of a peer's passes takes as long as the next


class Sides:
    def __init__(self, model: str, quantize: str, args: Namespace) -> None:
        self._args = args
        self._model = model
        self._quantize = quantize
        self._is_real = model == rows.REAL
        self._source = open_source(model if self._is_real else grown(model, args.work))
        self._has_dspark = model == rows.NANBEIGE
        self._acceptance = drafters.DSPARK_ACCEPTANCE if self._has_dspark else drafters.SMALL_MODEL_ACCEPTANCE

    def can_run(self, side: str, seed: int) -> bool:
        if side == rows.DRAFTER_IN_MATHS:
            return not self._is_real and _kind(seed) == "maths"
        if side in rows.ALL_OF_LLAMA:
            return bool(self._args.llama_server)
        needed = {rows.IK_LLAMA: self._args.ik_llama_bench, rows.RELEASE: self._args.release}
        return bool(needed.get(side, True))

    def turn(self, side: str, seed: int, known: list[int] | None) -> dict:
        """Its figures. `known` is this seed's answer, which only a side with a drafter needs."""
        prompt = encoded(self._source.tokenizer, PROMPTS[_kind(seed)])
        if side == rows.IK_LLAMA:
            return self._ik_llama()
        if side in rows.ALL_OF_LLAMA:
            llama = self._llama_on_real_weights if self._is_real else self._llama_on_random_weights
            return llama(rows.LLAMA_DRAFTING.get(side, 0), prompt, seed)
        return self._looplm(side, prompt, seed, known)

    def _looplm(self, side: str, prompt: list[int], seed: int, known: list[int] | None) -> dict:
        args = self._args
        settings = {"quantize": self._quantize, "threads": args.threads}
        job = {"model": str(self._source.folder), "settings": settings, "tokens": args.tokens, "seed": seed}
        if side in (rows.BATCH_DRAFTER, rows.BATCH_NO_DRAFTER):
            chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
            job["prompts"] = [encoded(self._source.tokenizer, each) for each in (*PROSE, *chats)]
        else:
            job["prompts"] = [prompt]
        rates = {
            rows.DRAFTER: None if self._is_real else self._acceptance.chat,
            rows.DRAFTER_IN_MATHS: self._acceptance.maths,
            rows.USELESS_DRAFTER: (0.0,),
        }
        if side in rates:
            job |= {"known": known, "rates": rates[side]}
        if side in (*rates, rows.BATCH_DRAFTER):
            settings["drafter"] = str(self._drafter)
        checkout = checkout_of(args.release, args.work) if side == rows.RELEASE else this_checkout(args.work)
        return checkout.run("benchmarks.drafters.turn", job, args.threads)

    @cached_property
    def _drafter(self) -> Path:
        if self._is_real:
            return open_source(drafters.SMOLLM).folder
        make = drafters.dspark_for if self._has_dspark else drafters.small_model_for
        return make(self._source.folder)

    def _llama_on_real_weights(self, drafts: int, prompt: list[int], seed: int) -> dict:
        options = ["--model", self._exported(self._model)]
        if not drafts:
            return {"speed": self._llama(options, prompt, self._peer_tokens, seed)["predicted_per_second"]}
        options += _drafting("draft-simple", self._exported(drafters.SMOLLM), drafts)
        options += ["--spec-draft-sampling", "probabilistic"]  # which is accepted more often than its default
        timings = self._llama(options, prompt, self._args.tokens, seed)
        return {"speed": timings["predicted_per_second"], "timings": timings}

    def _llama_on_random_weights(self, drafts: int, prompt: list[int], seed: int) -> dict:
        """A round of drafting and checking takes as long whatever it accepts, so one time serves for any rate."""
        work = self._args.work
        prompt = prompt[:PEER_PROMPT_TOKENS]
        options = ["--model", model_gguf(nearest(self._source.spec), GGUF_KINDS[self._quantize], work)]
        if not drafts:
            return {"speed": self._llama(options, prompt, self._peer_tokens, seed)["predicted_per_second"]}
        if self._has_dspark:
            options += _drafting("draft-dspark", dspark_gguf(drafters.DSPARK, "Q4_0", work), drafts)
        else:
            small = model_gguf(nearest(open_source(drafters.SMOLLM).spec), "Q4_0", work)
            options += _drafting("draft-simple", small, drafts)
        # With every draft accepted the answer ends with a whole round, and none is cut short.
        rounds = max(1, self._peer_tokens // 4)
        options += ["--spec-synth-rates", ",".join(["1"] * drafts)]
        timings = self._llama(options, prompt, 1 + rounds * (drafts + 1), seed)
        if timings.get("draft_n_accepted") != rounds * drafts:
            raise RuntimeError(f"llama-server did not run {rounds} rounds of {drafts} drafts: {timings}")
        round_seconds = timings["predicted_ms"] / 1000 / rounds
        return {
            "speed": drafters.tokens_per_round(self._acceptance.chat[0], drafts) / round_seconds,
            "speed in maths": drafters.tokens_per_round(self._acceptance.maths[0], drafts) / round_seconds,
            "timings": timings,
        }

    def _llama(self, options: list, prompt: list[int], tokens: int, seed: int) -> dict:
        return llama_timings(self._args.llama_server, options, self._args.threads, prompt, tokens, seed)

    def _ik_llama(self) -> dict:
        args = self._args
        if self._is_real:
            model = self._exported(self._model)
        else:  # it has no loops
            model = model_gguf(unrolled(self._source.spec), GGUF_KINDS[self._quantize], args.work, overlap=True)
        return {"speed": ik_speed(args.ik_llama_bench, model, args.threads, self._peer_tokens)}

    @property
    def _peer_tokens(self) -> int:
        return min(PEER_TOKENS, self._args.tokens)

    def _exported(self, model: str) -> Path:
        path = self._args.work / f"{Path(model).name}-{self._quantize}.gguf"
        if not path.exists():
            export(model, "gguf", path, quantize=self._quantize)
        return path


def _kind(seed: int) -> str:
    return next(islice(cycle(PROMPTS), seed, None))


def _drafting(kind: str, drafter: Path, drafts: int) -> list:
    return ["--spec-type", kind, "-md", drafter, "--spec-draft-n-max", drafts]
