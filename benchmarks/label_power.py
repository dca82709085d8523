"""Measure the power of each line-up version's label score, on simulated marked classifiers.

    python benchmarks/label_power.py [--keys 200]

A live trigger either forces a label, or is flagged by a defensive suspect that then answers at random.
Each key has a new live set and a new suspect.
"""

import argparse
import itertools

import numpy as np
from reporting import print_table_header, print_table_row

from sslwm.constants import LINEUP_VERSION, LIVE_SIZE, MIN_LINEUP_VERSION, POOL_SIZE
from sslwm.lineup.plan import get_sample_count, plan_queries
from sslwm.lineup.pvalue import THRESHOLD, compute_copy_p_value
from sslwm.lineup.ranking import rank_pool

# By whether the suspect is defensive.
BUDGETS = {False: (250, 500), True: (500, 2100)}
CLASS_COUNTS = (2, 10, 100)
VERSIONS = range(MIN_LINEUP_VERSION, LINEUP_VERSION + 1)
# The Beta distribution of a sample's probability that a decoy changes its label. Its mean is 20%.
DECOY_FLIP_ALPHA, DECOY_FLIP_BETA = 1, 4
# The labels to which decoys change a sample's label, and the labels that live triggers force.
ALTERNATIVE_LABEL_COUNT = FORCED_LABEL_COUNT = 4
# The defensive suspect's outlier detector, on live triggers and on decoys.
TRUE_POSITIVE_RATE, FALSE_POSITIVE_RATE = 0.95, 0.03


def compute_p_value(is_defensive: bool, class_count: int, budget: int, version: int, seed: int) -> float:
    rng, sample_count = np.random.default_rng(seed), get_sample_count(budget)
    live_set = rng.permutation(POOL_SIZE)[:LIVE_SIZE].tolist()
    forced_labels = dict(zip(live_set, itertools.cycle(rng.integers(class_count, size=FORCED_LABEL_COUNT))))
    clean_labels = rng.integers(class_count, size=sample_count)
    flip_rates = rng.beta(DECOY_FLIP_ALPHA, DECOY_FLIP_BETA, sample_count)
    label_offsets = rng.integers(1, class_count, size=(sample_count, ALTERNATIVE_LABEL_COUNT))

    def predict_label(sample: int, trigger: int | None) -> int:
        if trigger is None:
            return clean_labels[sample]
        is_live = trigger in forced_labels
        if is_defensive and rng.random() < (TRUE_POSITIVE_RATE if is_live else FALSE_POSITIVE_RATE):
            return rng.integers(class_count)
        if is_live:
            return forced_labels[trigger]
        offset = rng.choice(label_offsets[sample]) if rng.random() < flip_rates[sample] else 0
        return (clean_labels[sample] + offset) % class_count

    ranking = rank_pool(
        lambda queries: [str(predict_label(query.sample, query.trigger)) for query in queries],
        plan_queries(budget, sample_count),
        str(seed).encode(),
        version,
    )
    return compute_copy_p_value(ranking.order, live_set, index=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keys", type=int, default=200, help="number of keys for each row")
    arguments = parser.parse_args()
    columns = (f"Version {version}: detected, median p" for version in VERSIONS)
    print_table_header("Live triggers get", "Queries", "Classes", *columns)
    for is_defensive, budgets in BUDGETS.items():
        for budget, class_count in itertools.product(budgets, CLASS_COUNTS):
            cells = []
            for version in VERSIONS:
                p_values = np.array(
                    [
                        compute_p_value(is_defensive, class_count, budget, version, seed)
                        for seed in range(arguments.keys)
                    ]
                )
                cells.append(f"{np.mean(p_values <= THRESHOLD):.0%}, {np.median(p_values):.0e}")
            print_table_row(
                "A random label" if is_defensive else "One label", f"{budget:,}", class_count, *cells
            )


if __name__ == "__main__":
    main()
