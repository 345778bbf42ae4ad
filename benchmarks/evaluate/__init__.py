"""How fast evaluation runs, and what quantising loses."""
