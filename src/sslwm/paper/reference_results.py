"""The results that the paper reports. Accuracies are percentages."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReferenceRow:
    """A row of Table III: (accuracy, MAD index) of each model, and the verification time."""

    clean: tuple[float, float]
    marked: tuple[float, float]
    seconds: float


# Tiny ImageNet is compared with the paper's STL-10, which is also derived from ImageNet.
_REFERENCE_TASKS = {"tiny_imagenet": "stl10"}

TABLE_III = {
    ("simclr", "cifar10"): ReferenceRow((84.33, -0.92), (83.81, 99.45), 4.78),
    ("simclr", "stl10"): ReferenceRow((72.31, -1.42), (71.29, 22.24), 4.59),
    ("simclr", "gtsrb"): ReferenceRow((64.07, 0.02), (64.29, 53.43), 5.97),
    ("simclr", "cinic10"): ReferenceRow((71.04, -1.74), (70.34, 37.47), 6.54),
    ("moco", "cifar10"): ReferenceRow((85.06, -0.83), (83.43, 27.97), 4.84),
    ("moco", "stl10"): ReferenceRow((70.71, -3.92), (70.13, 99.45), 4.86),
    ("moco", "gtsrb"): ReferenceRow((78.55, -0.31), (78.14, 53.97), 5.25),
    ("moco", "cinic10"): ReferenceRow((76.00, -0.67), (73.52, 27.26), 5.16),
    ("byol", "cifar10"): ReferenceRow((83.24, -1.09), (87.23, 17.49), 5.61),
    ("byol", "stl10"): ReferenceRow((55.49, -0.98), (58.54, 3.67), 7.70),
    ("byol", "gtsrb"): ReferenceRow((75.54, -0.57), (79.86, 32.54), 6.65),
    ("byol", "cinic10"): ReferenceRow((64.31, -0.57), (69.93, 9.51), 9.47),
    ("clip", "cifar10"): ReferenceRow((67.74, -1.50), (70.20, 4.22), 17.84),
    ("clip", "stl10"): ReferenceRow((94.60, -3.59), (92.60, 57.07), 17.41),
    ("clip", "gtsrb"): ReferenceRow((29.83, 0.14), (26.50, 5.94), 57.72),
    ("bigan", "cifar10"): ReferenceRow((55.11, -1.12), (51.27, 3.74), 2.01),
    ("bigan", "stl10"): ReferenceRow((52.51, 0.38), (50.27, 13.66), 1.68),
    ("bigan", "gtsrb"): ReferenceRow((95.75, 0.67), (90.05, 27.09), 1.90),
    ("bigan", "cinic10"): ReferenceRow((45.26, -1.62), (42.94, 6.02), 2.02),
    ("bert", "snli"): ReferenceRow((79.59, 0.25), (78.06, 16.18), 49.03),
    ("bert", "mrpc"): ReferenceRow((73.84, 1.22), (73.32, 63.42), 30.88),
    ("bert", "imdb"): ReferenceRow((90.28, -0.09), (90.33, 55.27), 37.69),
}
# (clean model, marked model including its pre-training)
TRAINING_MINUTES = {
    "simclr": (603, 1072),
    "moco": (505, 717),
    "byol": (919, 1833),
    "bigan": (6700, 6732),
    "clip": (0, 318),
    "bert": (0, 46),
}
# The next three tables map to the marked model's (accuracy, MAD index).
FULL_FINE_TUNING = {
    ("simclr", "cifar10"): (85.19, 34.05),
    ("simclr", "stl10"): (76.00, 44.76),
    ("simclr", "gtsrb"): (97.99, 480.54),
    ("simclr", "cinic10"): (75.09, 45.85),
    ("clip", "cifar10"): (86.00, 31.86),
    ("clip", "stl10"): (81.79, 21.51),
    ("clip", "gtsrb"): (93.13, 100.71),
}
INPUT_NOISE = {
    ("simclr", "cifar10"): (83.00, 167.50),
    ("simclr", "stl10"): (71.61, 22.97),
    ("simclr", "gtsrb"): (61.56, 54.15),
    ("simclr", "cinic10"): (70.19, 41.10),
}
# The paper does not name the method here. Its noise is far stronger than ours, which costs under 3 points.
SCORE_NOISE = {
    "cifar10": (46.22, 14.19),
    "stl10": (34.21, 18.75),
    "gtsrb": (13.74, 26.18),
    "cinic10": (38.35, 7.81),
}
# Tables IV and V and their discussion, by detector or removal attack, with one cell for each method.
_STEALTH_METHODS = ("simclr", "moco", "byol", "bigan")
_STEALTH_ROWS = {
    "neural-cleanse": ("Jaccard 0", "Jaccard 0", "Jaccard 0", "not flagged"),
    "abs": ("Jaccard 0.09", "Jaccard 0.065", "not flagged", "not flagged"),
    "mntd": ("not flagged",) * 4,
    "beatrix": ("detection 0.002", "detection 0.002", "detection 0", "detection 0.004"),
    "lof-traffic": ("detection 0", "detection 0.035", "detection 0.01", "detection 0.01"),
    "Neural Cleanse unlearning": ("index 19.3", "index 35.7", "index 9.9", ""),
    "Neural Cleanse pruning": ("index 38.2", "index 29.6", "index 4.5", ""),
    "Februus": ("74.9%, 41.8", "74.2%, 11.7", "76.6%, 8.3", "48.8%, 4.7"),
}
STEALTH = {
    method: {name: cells[index] for name, cells in _STEALTH_ROWS.items()}
    for index, method in enumerate(_STEALTH_METHODS)
}
# Section V-E: the MAD indices of (SSLGuard, SSL-WM).
SSLGUARD_COMPARISON = {
    "cifar10": (-0.675, 88.95),
    "cinic10": (-0.674, 47.06),
    "gtsrb": (0.305, 68.01),
    "stl10": (3.512, 50.17),
}
# Section VI: the watermark accuracy of Wu et al., averaged over tasks.
OWNER_WATERMARK_ACCURACY = 89.01
FORGER_WATERMARK_ACCURACY = 92.32


def get_reference_task(task_name: str) -> str:
    """Return the name of the paper's task that `task_name` is compared with."""
    return _REFERENCE_TASKS.get(task_name, task_name)


def format_accuracy_and_index(result: tuple[float, float] | None) -> str:
    return "" if result is None else "{:.1f}%, {:.1f}".format(*result)
