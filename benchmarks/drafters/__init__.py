"""Decoding with a drafter, against the best peer in its best mode."""
