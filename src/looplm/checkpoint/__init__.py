"""Checkpoints: the published families as they are, GGUF files, and our own format. No code in one is ever run."""
