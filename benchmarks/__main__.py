"""The one entry point: `python -m benchmarks` lists the benchmarks, and `python -m benchmarks NAME ...` runs one.

A benchmark is a module listed below. It has a `main()` that parses `sys.argv`, and a docstring whose first line says
what it measures.
"""

import ast
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

BENCHMARKS = {
    "generation": "benchmarks.decode.generation",
    "drafters": "benchmarks.drafters.run",
    "prefill": "benchmarks.decode.prefill",
    "long-context": "benchmarks.decode.long_context",
    "cases": "benchmarks.decode.cases",
    "designs": "benchmarks.decode.designs",
    "dory": "benchmarks.decode.dory",
    "inkling": "benchmarks.decode.inkling",
    "inkling-memory": "benchmarks.decode.inkling_memory",
    "hrm-text": "benchmarks.decode.hrm_text",
    "real-drafts": "benchmarks.decode.real_drafts",
    "rows": "benchmarks.decode.rows",
    "gguf": "benchmarks.decode.gguf_file",
    "startup": "benchmarks.decode.startup",
    "restarts": "benchmarks.decode.restarts",
    "serving": "benchmarks.serve.serving",
    "soak": "benchmarks.serve.soak",
    "training": "benchmarks.train.training",
    "planning": "benchmarks.train.planning",
    "halting": "benchmarks.train.halting",
    "data": "benchmarks.train.data",
    "converting": "benchmarks.train.converting",
    "distilling": "benchmarks.train.distilling",
    "rl": "benchmarks.train.rl",
    "countdown": "benchmarks.train.countdown",
    "evaluation": "benchmarks.evaluate.evaluation",
    "quantization": "benchmarks.evaluate.quantization",
    "gguf-rounding": "benchmarks.evaluate.gguf_rounding",
    "sudoku": "benchmarks.grids.sudoku",
    "sudoku-picture": "benchmarks.grids.sudoku_picture",
    "breadth": "benchmarks.breadth.run",
    "commits": "benchmarks.commits.compare",
    "alternate": "benchmarks.commits.alternate",
    "gpu": "benchmarks.gpu",
}


def summary(module: str) -> str:
    """Read from the source, since importing every benchmark would take many seconds."""
    source = Path(find_spec(module).origin).read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)).splitlines()[0]


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("--help", "-h"):
        print("usage: python -m benchmarks NAME [--help]\n")
        for listed, module in BENCHMARKS.items():
            print(f"{listed:16}{summary(module)}")
        return
    if name not in BENCHMARKS:
        sys.exit(f"no benchmark is called {name!r}: choose from {', '.join(BENCHMARKS)}")
    del sys.argv[1]
    import_module(BENCHMARKS[name]).main()


if __name__ == "__main__":
    main()
