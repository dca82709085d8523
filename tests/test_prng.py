from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from sslwm.prng import HmacPrng, derive_bytes


def test_derive_bytes_is_hmac_sha256():
    """The second test case of RFC 4231."""
    expected = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
    assert derive_bytes(b"Jefe", "what do ya want for nothing?").hex() == expected


def test_fixed_vectors():
    assert HmacPrng(b"seed", "label").sample_indices(100, 6) == [91, 66, 78, 57, 46, 45]
    assert HmacPrng(b"seed", "label").shuffle_items("abcdef") == list("fdeacb")


@settings(derandomize=True, deadline=None)
@given(st.binary(max_size=8), st.integers(0, 40), st.integers(0, 50))
def test_indices_are_a_prefix_of_a_fisher_yates_shuffle(seed, population_size, sample_count):
    prng, items = HmacPrng(seed, "label"), list(range(population_size))
    for position in range(population_size):
        swap_position = position + prng.next_int(population_size - position)
        items[position], items[swap_position] = items[swap_position], items[position]
    assert HmacPrng(seed, "label").sample_indices(population_size, sample_count) == items[:sample_count]


def test_a_huge_population_is_not_materialized():
    assert len(set(HmacPrng(b"seed", "label").sample_indices(10**30, 5))) == 5


def test_every_order_is_equally_likely():
    counts = Counter(tuple(HmacPrng(b"seed", str(label)).shuffle_items("abcd")) for label in range(2400))
    assert len(counts) == 24
    assert chisquare(list(counts.values())).pvalue > 0.001
