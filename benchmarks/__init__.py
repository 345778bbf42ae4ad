"""Measurements of speed. `python -m benchmarks`, from the root of the repository, lists them."""
