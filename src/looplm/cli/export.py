"""`looplm export`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from looplm.cli.settings import ModelArgument
lazy from looplm.export import export as write


def export(
    model: ModelArgument,
    format: Annotated[str, Option(help="hf: a folder in the family's published format. gguf: a file for llama.cpp.")],
    out: Annotated[Path, Option(help="A new folder or file.")],
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. By default the checkpoint's.")] = None,
    quantize: Annotated[str | None, Option(help="For gguf: int8 (Q8_0) or int4 (Q4_0). Changes the output.")] = None,
    unroll: Annotated[
        bool, Option("--unroll", help="Store a block for each visit, for engines without loops.")
    ] = False,
) -> None:
    """Write a model for transformers or llama.cpp."""
    architecture = write(model, format.lower(), out, dtype=dtype, quantize=quantize, unroll=unroll)
    print(f"{out}: architecture {architecture}")
