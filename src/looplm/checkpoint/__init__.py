"""Checkpoint folders: the published families as they are, and our own format. No code in a folder is ever run."""
