"""One commit's loaded model. For each seed on stdin it takes a short turn, and prints its speeds as JSON."""

import json
import sys

import looplm
from benchmarks.commits.turn import SAMPLED, prompts

_NEW_TOKENS = 16

if __name__ == "__main__":
    folder, quantize = sys.argv[1:]
    llm = looplm.LLM(folder, quantize=quantize, device="cpu", prefix_cache=False)
    for line in sys.stdin:
        seed = int(line)
        question = [{"role": "user", "content": prompts(1, seed)[0]}]
        answer = llm.chat(question, max_tokens=_NEW_TOKENS, seed=seed, **SAMPLED)
        speeds = {
            "decoding": answer.tokens_per_second,
            "prefill": answer.prompt_tokens / answer.stats.prefill_seconds,
        }
        print(json.dumps(speeds), flush=True)
