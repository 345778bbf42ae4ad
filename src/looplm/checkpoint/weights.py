"""Replaced by `source.ModelSource`."""

from looplm.checkpoint.opening import ModelLike as ModelLike
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.source import ModelSource


class Weights(ModelSource):
    of = staticmethod(open_source)
