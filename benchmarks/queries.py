"""Measure the p-value per query budget on a frozen encoder, for heads of 2 to 200 classes and many seeds.

    python benchmarks/queries.py timm/resnet18.a1_in1k --dataset gtsrb --data DATA --work WORK

It uses the first copy that marking.py cached in WORK. The features of every trigger on every probe are
computed once and cached there. Each seed permutes the probes and the pool, and replays a line-up on them.
With --paper, the paper's MAD test also runs on the 10-class head.
"""

import random
from typing import NamedTuple

import numpy as np
from arguments import build_model_parser, create_model_work_directory
from marked_copies import PLACEMENT_SEED_STRIDE
from reporting import print_json_line, round_p_value
from sklearn.cluster import KMeans
from tasks import read_dataset
from thief import fit_logistic_head, load_backbone

import sslwm
from sslwm.constants import POOL_SIZE, Modality
from sslwm.lineup.plan import plan_queries
from sslwm.lineup.pvalue import compute_copy_p_value
from sslwm.lineup.ranking import PLACEMENT_SEED_COUNT, rank_pool
from sslwm.paper.mad import CLEAN_SET_COUNT, compute_mad_index
from sslwm.triggers.pool import Pool


class DatasetConfig(NamedTuple):
    modality: Modality
    train_count: int
    class_counts: tuple[int, ...]


DATASETS = {
    "gtsrb": DatasetConfig("image", 1290, (2, 10, 43)),
    "tiny_imagenet": DatasetConfig("image", 2000, (2, 10, 200)),
    "ag_news": DatasetConfig("text", 2000, (2, 10, 200)),
}
PAPER_CLASS_COUNT, PAPER_SAMPLE_COUNT = 10, 500
LINEUP_SEED_BYTES = 16
# The column of the unstamped probe, after one column per trigger.
CLEAN_COLUMN = -1


def extract_probe_features(backbone, pool, probes):
    """Return (probes, POOL_SIZE + 1, feature_dim): each probe with every trigger, and then clean."""
    rng, features = random.Random(0), []
    for probe in probes:
        placement_seed = rng.randrange(PLACEMENT_SEED_COUNT)
        stamped = [pool.stamp(probe, trigger_index, placement_seed) for trigger_index in range(POOL_SIZE)]
        features.append(backbone.extract_features([*stamped, probe]))
    return np.array(features)


def relabel_samples(features, labels, class_count):
    """Merge the dataset's classes at random into `class_count` classes. If it has too few, use k-means."""
    if class_count > labels.max() + 1:
        return KMeans(class_count, random_state=0).fit_predict(features)
    return np.random.default_rng(0).permutation(labels.max() + 1)[labels] % class_count


def replay_lineup(predictions, live_set, budget, seed):
    """Return the p-value and query count of a line-up on `predictions` (probes, POOL_SIZE + 1), permuted."""
    rng = np.random.default_rng(seed)
    predictions, columns = rng.permutation(predictions), rng.permutation(POOL_SIZE)

    def answer_queries(queries):
        return [
            str(predictions[sample_index, CLEAN_COLUMN if trigger_index is None else columns[trigger_index]])
            for sample_index, trigger_index, _ in queries
        ]

    ranking = rank_pool(answer_queries, plan_queries(budget, len(predictions)), rng.bytes(LINEUP_SEED_BYTES))
    return compute_copy_p_value(columns[list(ranking.order)].tolist(), live_set, 0), ranking.queries


def run_paper_test(backbone, head, samples, pool, trigger_index):
    """As in the paper's code, `samples` form ten clean sets, and all of them stamped form one more."""
    stamped_samples = [
        pool.stamp(sample, trigger_index, PLACEMENT_SEED_STRIDE * index)
        for index, sample in enumerate(samples)
    ]
    clean_predictions = head.predict(backbone.extract_features(samples))
    stamped_predictions = head.predict(backbone.extract_features(stamped_samples))
    mad_index = compute_mad_index(np.split(clean_predictions, CLEAN_SET_COUNT), stamped_predictions)
    print_json_line(test="paper's code", queries=2 * len(samples), mad_index=round(mad_index, 1))


def main():
    parser = build_model_parser(__doc__)
    parser.add_argument("--dataset", choices=DATASETS, required=True)
    parser.add_argument("--probes", type=int, default=44, help="number of test samples that are stamped")
    parser.add_argument("--budgets", type=int, nargs="+", default=[500], help="queries per line-up")
    parser.add_argument("--seeds", type=int, default=50, help="line-ups per head and budget")
    parser.add_argument("--paper", action="store_true", help="also run the paper's MAD test")
    arguments = parser.parse_args()
    work_directory = create_model_work_directory(arguments)
    modality, train_count, class_counts = DATASETS[arguments.dataset]
    key, backbone = sslwm.Key.load(work_directory / "0.key"), load_backbone(work_directory / "copy-0")
    pool, live_set = Pool(key.derive_pool_seed(modality), modality), key.derive_live_set(modality, 0)
    train_samples, train_labels = read_dataset(arguments.data, arguments.dataset, "train", train_count)
    test_count = max(arguments.probes, PAPER_SAMPLE_COUNT)
    test_samples = read_dataset(arguments.data, arguments.dataset, "test", test_count).samples
    if not (cache_path := work_directory / f"{arguments.dataset}-{arguments.probes}.npz").exists():
        probe_features = extract_probe_features(backbone, pool, test_samples[: arguments.probes])
        np.savez(cache_path, train=backbone.extract_features(train_samples), stamped=probe_features)
    with np.load(cache_path) as cache:
        train_features, probe_features = cache["train"], cache["stamped"]

    for class_count in class_counts:
        head = fit_logistic_head(train_features, relabel_samples(train_features, train_labels, class_count))
        predictions = np.array([head.predict(features) for features in probe_features])
        for budget in arguments.budgets:
            runs = (replay_lineup(predictions, live_set, budget, seed) for seed in range(arguments.seeds))
            p_values, query_counts = zip(*runs, strict=True)
            print_json_line(
                classes=class_count,
                queries=max(query_counts),
                median_p=round_p_value(np.median(p_values)),
                max_p=round_p_value(max(p_values)),
                at_most_1e_9=f"{sum(p_value <= 1e-9 for p_value in p_values)} of {arguments.seeds}",
            )
        if arguments.paper and class_count == PAPER_CLASS_COUNT:
            run_paper_test(backbone, head, test_samples[:PAPER_SAMPLE_COUNT], pool, live_set[0])


if __name__ == "__main__":
    main()
