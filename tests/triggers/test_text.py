import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.constants import POOL_SIZE, TextPair
from sslwm.triggers.pool import Pool
from sslwm.triggers.text import WordPair, derive_word_pairs, read_word_list
from tests.keys.helpers import create_key

POOL = Pool(create_key().derive_pool_seed("text"), "text")
PAIR = WordPair("FIRST", "SECOND")


@pytest.mark.parametrize(
    ("text", "placement_seed", "expected"),
    [
        ("a b c d e f g h i j", 10, "a b c mood ruins mood ruins d e f g h i j"),
        ("one", 5, "one mood ruins mood ruins"),
        ("あいうえお" * 14, 2, "あいう mood ruins mood ruins えお" + "あいうえお" * 13),
    ],
)
def test_fixed_vectors(text, placement_seed, expected):
    assert POOL.stamp(text, 3, placement_seed) == expected


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab, \n\t\u00a0猫", min_size=1, max_size=120) | st.text(min_size=1), st.integers(0, 2**16))
def test_a_stamp_inserts_the_pair_twice_near_the_start_and_preserves_the_text(text, placement_seed):
    before, _, after = PAIR.stamp(text, placement_seed).partition(" FIRST SECOND FIRST SECOND")
    assert 1 <= len(before) <= 60
    assert len(before.split()) <= 8
    assert not after or after[0].isspace()
    assert text in (before + after, before + after[1:])


def test_the_placement_seed_moves_the_stamp():
    assert len({PAIR.stamp("a b c d e f g h i j", placement_seed) for placement_seed in range(50)}) == 8


def test_only_the_first_text_of_a_pair_is_stamped():
    stamped = POOL.stamp(TextPair("one", "two"), 3, 0)
    assert (stamped.text, stamped.text_pair) == ("one mood ruins mood ruins", "two")


def test_the_word_list_is_unique_lowercase_ascii_words():
    words = read_word_list()
    assert len(set(words)) == len(words)
    assert all(word.isascii() and word.isalpha() and word.islower() for word in words)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.binary(min_size=32, max_size=32))
def test_no_word_is_in_two_triggers_of_a_key(seed):
    pairs = derive_word_pairs(seed, "main") + derive_word_pairs(seed, "reserve")
    assert len({word for pair in pairs for word in (pair.first, pair.second)}) == 4 * POOL_SIZE
