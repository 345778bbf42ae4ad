"""One prefill by whichever looplm is on the path. It takes the job as JSON, and prints its speed as JSON."""

import json
import sys

import looplm

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    llm = looplm.LLM(job["model"], quantize=job["quantize"], device="cpu", prefix_cache=False)
    for prompt in (job["prompt"][:2], job["prompt"]):  # the first touches the weights, off the clock
        (result,) = llm.generate([prompt], max_tokens=1)
    print(json.dumps({"speed": len(prompt) / result.stats.prefill_seconds}))
