"""These values are the key format. If one changes, existing keys no longer find their marks."""

import hashlib
import hmac
from collections import Counter
from itertools import product

import pytest
from scipy.stats import chisquare

from sslwm.constants import LIVE_SIZE, MAX_COPIES, POOL_SIZE
from sslwm.keys.key import Key
from sslwm.triggers.pool import Pool
from sslwm.triggers.text import read_word_list
from tests.keys.helpers import OWNER, SECRET, create_key

KEY = create_key()


def test_commitment():
    assert KEY.commitment == "52998f1985dbeaf351f0a5516b8510f552f618886ec26715ba9a7abeabb7663f"


def test_pool_seeds():
    assert (
        KEY.derive_pool_seed("image").hex()
        == "ba82afdf942797c3a8991adb64ce2366b645fe35d93c7b628198ef2711d5fbe0"
    )
    assert (
        KEY.derive_pool_seed("text").hex()
        == "ac48f677395d0b784012edb03ac004ab9aa731234b7edc1200309ac5951e58e0"
    )


def test_training_seed():
    assert KEY.derive_training_seed("targets") == 725980290335759754


@pytest.mark.parametrize(
    ("modality", "pool", "index", "expected"),
    [
        ("image", "main", 0, "60 59 95 42 46 31 6 72 54 123 105 52 0 71 16 18"),
        ("image", "main", 1023, "70 113 85 67 49 99 74 84 111 114 117 92 63 43 45 12"),
        ("image", "reserve", 0, "61 33 2 103 80 43 64 72 5 113 127 100 62 109 84 81"),
        ("text", "main", 0, "55 118 40 42 107 67 48 93 30 23 99 88 112 69 119 54"),
        ("text", "main", 1023, "70 33 55 34 88 22 61 97 48 111 74 105 68 0 8 62"),
        ("text", "reserve", 0, "2 29 49 108 17 96 26 125 57 68 69 93 66 119 102 90"),
    ],
)
def test_live_sets(modality, pool, index, expected):
    assert KEY.derive_live_set(modality, index, pool) == list(map(int, expected.split()))


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("main", "3ec7d7fa87ad2560681fdd7a35efc280b158d3628701d1a0d60338a1df667718"),
        ("reserve", "1939b955ea13f3cdab288ac3246b416eff0fc2b3e3199d8238f449b4f4e1e75d"),
    ],
)
def test_patches(pool, expected):
    patches = Pool(KEY.derive_pool_seed("image"), "image", pool).triggers
    assert hashlib.sha256(b"".join(bytes(patch.colors) for patch in patches)).hexdigest() == expected


@pytest.mark.parametrize(
    ("pool", "start", "expected"),
    [
        ("main", "swelling barrel", "68f066c87777b5e7bdc1f0cb8900e69c7573742e1b3b4fb5be8878e1e0e27e85"),
        ("reserve", "skirt cheering", "80f8da122eaca1e63fb794cc8999b0fa241b29c1b7b01706b83dc29734009c31"),
    ],
)
def test_word_pairs(pool, start, expected):
    pairs = Pool(KEY.derive_pool_seed("text"), "text", pool).triggers
    words = " ".join(f"{pair.first} {pair.second}" for pair in pairs)
    assert words.startswith(start)
    assert hashlib.sha256(words.encode()).hexdigest() == expected


def test_word_list():
    digest = hashlib.sha256("\n".join(read_word_list()).encode()).hexdigest()
    assert digest == "aab092e068e6be2fcf730ba001179d79b5fc90f12b93d01207367c46557d2399"


def test_a_standard_library_implementation_gives_the_same_derivations():
    def compute_hmac(key, label):
        return hmac.new(key, label.encode(), hashlib.sha256).digest()

    def draw_integer(seed, label, position):
        return int(compute_hmac(compute_hmac(seed, label), str(position)).hex(), 16)

    def shuffle_items(items, seed, label):
        for position in range(len(items)):
            other = position + draw_integer(seed, label, position) % (len(items) - position)
            items[position], items[other] = items[other], items[position]
        return items

    assert KEY.commitment == hashlib.sha256(b"sslwm-commitment-v1\0" + SECRET + OWNER.encode()).hexdigest()
    root = hashlib.scrypt(SECRET, salt=OWNER.encode(), n=16384, r=8, p=1, dklen=32)
    assert KEY.derive_live_set("text", 7) == shuffle_items(list(range(128)), root, "live/text/main/7")[:16]
    patch = Pool(KEY.derive_pool_seed("image"), "image", "reserve").triggers[5]
    cells = {}
    for cell_index, (row, column) in enumerate(product(range(4), repeat=2)):
        allowed = sorted(set(range(8)) - {cells.get((row - 1, column)), cells.get((row, column - 1))})
        cells[row, column] = allowed[
            draw_integer(compute_hmac(root, "pools/image"), "reserve/5", cell_index) % len(allowed)
        ]
    assert patch.colors == tuple(cells.values())
    pair = Pool(KEY.derive_pool_seed("text"), "text", "reserve").triggers[1]
    assert [pair.first, pair.second] == shuffle_items(
        read_word_list(), compute_hmac(root, "pools/text"), "words"
    )[258:260]


def test_a_secret_cannot_be_claimed_under_another_name():
    other = Key("Someone else", SECRET)
    assert other.commitment != KEY.commitment
    assert other.derive_pool_seed("text") != KEY.derive_pool_seed("text")
    assert other.derive_live_set("text", 0) != KEY.derive_live_set("text", 0)


def test_live_sets_differ_and_are_uniform_over_the_pool():
    live_sets = {frozenset(KEY.derive_live_set("image", index)) for index in range(MAX_COPIES)}
    assert (len(live_sets), set(map(len, live_sets))) == (MAX_COPIES, {LIVE_SIZE})
    counts = Counter(trigger for live_set in live_sets for trigger in live_set)
    assert set(counts) == set(range(POOL_SIZE))
    assert chisquare(list(counts.values())).pvalue > 0.001
