"""Models that answer in place."""
