"""The bytes that one token adds to a text, which may be only part of a character."""

import re
from collections.abc import Container

import tokenizers
from tokenizers.decoders import Decoder

# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)}


class TokenBytes(dict[int, bytes]):
    """By token id, each found when first asked for. Hidden and unknown ids add nothing."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: Container[int], starts_text: bool) -> None:
        self._backend = backend
        self._hidden = hidden
        self._starts_text = starts_text

    def __missing__(self, token_id: int) -> bytes:
        token = None if token_id in self._hidden else self._backend.id_to_token(token_id)
        self[token_id] = b"" if token is None else _token_bytes(self._backend.decoder, token, self._starts_text)
        return self[token_id]


def _token_bytes(decoder: Decoder | None, token: str, starts_text: bool) -> bytes:
    decode = " ".join if decoder is None else decoder.decode
    # SentencePiece decoders strip the first token's space, so a later token is decoded behind a stand-in.
    text = decode([token]) if starts_text else decode(["a", token])[1:]
    if "\ufffd" in text:  # the library returns only strings, so partial characters are read from the spelling
        fallback = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)
        if fallback:
            return bytes.fromhex(fallback[1])
        if all(char in _BYTE_OF for char in token):
            return bytes(_BYTE_OF[char] for char in token)
    return text.encode()
