"""Small runs that test what the papers claim. Run one with `python -m evidence NAME`; see docs/results.md."""
