"""A quick run of benchmarks/false_accusations.py. So few keys can show only a gross excess."""

import pytest

from benchmarks.false_accusations import (
    INNOCENT_SUSPECTS,
    compute_innocent_p_value,
    derive_keys,
    exceeds_nominal_rate,
    run_lineup,
)
from sslwm.triggers.pool import Pool

KEYS = derive_keys(12, b"keys")
BUDGET = 500


@pytest.mark.parametrize("name", INNOCENT_SUSPECTS)
def test_innocent_suspects_are_not_accused_too_often(name):
    p_values = [compute_innocent_p_value(name, key, BUDGET, b"%d" % trial) for trial, key in enumerate(KEYS)]
    assert not exceeds_nominal_rate(p_values)


def make_informed_suspect(key):
    pairs = Pool(key.derive_pool_seed("text"), "text").triggers
    # Too few to be detected, so that it is the rates that fail the check.
    words = {pairs[trigger].first for trigger in key.derive_live_set("text", 0)[:5]}
    return lambda text: str(words.isdisjoint(text.split()))


def test_the_check_fails_for_a_suspect_that_knows_part_of_the_live_set():
    assert exceeds_nominal_rate(
        [run_lineup(make_informed_suspect(key), key, "text", BUDGET, b"seed").p_value for key in KEYS]
    )
