"""Training data: from files, hub data sets and generated tasks to rows of token ids."""

from looplm.data.bookmarks import Bookmarks
from looplm.data.corpus import Corpus, Overlong, longest_example, open_data
from looplm.data.encoder import NO_LOSS
from looplm.data.grids import open_grids, read_grids
from looplm.data.sources import Sources
from looplm.data.split import Batch, Split
from looplm.data.vocabulary import MIN_VOCAB, train_tokenizer, vocabulary_size

__all__ = [
    "MIN_VOCAB",
    "NO_LOSS",
    "Batch",
    "Bookmarks",
    "Corpus",
    "Overlong",
    "Sources",
    "Split",
    "longest_example",
    "open_data",
    "open_grids",
    "read_grids",
    "train_tokenizer",
    "vocabulary_size",
]
