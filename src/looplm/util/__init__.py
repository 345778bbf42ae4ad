"""Plumbing that every package may use: errors, files, the machine and tables. Nothing here imports torch."""
