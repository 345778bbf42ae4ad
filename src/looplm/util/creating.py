"""Moved to `atomic`."""

from looplm.util.atomic import creating, require_unused

__all__ = ["creating", "require_unused"]
