"""Recipes that test what the papers claim, each run by `looplm train`. See docs/results.md."""
