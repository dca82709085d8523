"""Text triggers: two uncommon dictionary words, adjacent, inserted twice near the start of a text."""

import re
from dataclasses import dataclass
from importlib.resources import files

from sslwm.constants import POOL_SIZE, PoolName
from sslwm.prng import HmacPrng

# Limits on the text before a stamp, so that the stamp survives a suspect's truncation.
_MAX_PREFIX_WORDS = 8
_MAX_PREFIX_CHARACTERS = 60
_WORDS_PER_POOL = 2 * POOL_SIZE
_WORD_END = re.compile(r"(?<=\S)(?=\s|$)")


@dataclass(frozen=True)
class WordPair:
    first: str
    second: str

    def stamp(self, text: str, placement_seed: int) -> str:
        """Return `text` with the pair inserted twice in a row.

        With the repetition, removing any one word barely lowers perplexity, so outlier filters keep them.
        """
        return insert_words(text, f"{self.first} {self.second} {self.first} {self.second}", placement_seed)


def insert_words(text: str, words: str, placement_seed: int) -> str:
    """Insert `words` after one of the first words of `text`, selected by `placement_seed`.

    They never go first, because tokenizers encode the first word differently.
    """
    word_ends = (match.start() for match in _WORD_END.finditer(text[: _MAX_PREFIX_CHARACTERS + 1]))
    offsets = [offset for offset in word_ends if offset <= _MAX_PREFIX_CHARACTERS][:_MAX_PREFIX_WORDS]
    if offsets:
        offset = offsets[placement_seed % len(offsets)]
        return f"{text[:offset]} {words}{text[offset:]}"
    # In a script without spaces, each character counts as a word.
    offset = 1 + placement_seed % _MAX_PREFIX_WORDS
    return f"{text[:offset]} {words} {text[offset:]}"


def read_word_list() -> list[str]:
    """Return the trigger vocabulary. Changing a word or the order changes every key's triggers."""
    return (files("sslwm.triggers") / "words.txt").read_text(encoding="utf-8").split()


def derive_word_pairs(seed: bytes, pool: PoolName) -> list[WordPair]:
    """Return the POOL_SIZE pairs of `pool`. Both pools share one shuffle, so no word is in two triggers."""
    vocabulary = read_word_list()
    indices = HmacPrng(seed, "words").sample_indices(len(vocabulary), 2 * _WORDS_PER_POOL)
    pool_indices = indices[:_WORDS_PER_POOL] if pool == "main" else indices[_WORDS_PER_POOL:]
    return [
        WordPair(vocabulary[first], vocabulary[second])
        for first, second in zip(pool_indices[::2], pool_indices[1::2], strict=True)
    ]
