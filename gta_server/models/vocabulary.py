"""The bytes that each token of a language model stands for."""

import re

from tokenizers import Tokenizer, decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


def token_bytes(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """Indexed by token id. Special tokens and unused ids stand for nothing."""
    byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    added = tokenizer.get_added_tokens_decoder()

    def spell(token_id: int) -> bytes:
        if token_id in added:
            return b"" if added[token_id].special else str(added[token_id].content).encode()
        token: str = tokenizer.id_to_token(token_id) or ""
        if byte_level:
            return bytes(byte_of[char] for char in token)
        if fallback := _BYTE_FALLBACK.fullmatch(token):
            return bytes.fromhex(fallback[1])
        return token.replace("▁", " ").encode()

    return [spell(token_id) for token_id in range(size)]
