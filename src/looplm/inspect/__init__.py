"""Looking inside the loop: what each loop predicts, and the state at any visit."""

from looplm.inspect.hooks import Visit, hook, patch, record, visits
from looplm.inspect.page import page
from looplm.inspect.trace import Trace, trace

__all__ = ["Trace", "Visit", "hook", "page", "patch", "record", "trace", "visits"]
