"""This checkout against earlier commits of looplm."""
