"""How fast one sequence decodes."""
