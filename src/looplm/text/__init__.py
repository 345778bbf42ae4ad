"""Text to token ids and back: tokenizer, chat template and streamed decoding."""

from looplm.text.files import TOKENIZER_FILES, TOKENIZER_PATTERNS
from looplm.text.stream import Piece, TextStream
from looplm.text.tokenizer import Tokenizer

__all__ = ["TOKENIZER_FILES", "TOKENIZER_PATTERNS", "Piece", "TextStream", "Tokenizer"]
