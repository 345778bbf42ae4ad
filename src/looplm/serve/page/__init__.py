"""The chat page: its files, which anyone may fetch, and its routes."""

from looplm.serve.page.routes import OPEN_PATHS, router

__all__ = ["OPEN_PATHS", "router"]
