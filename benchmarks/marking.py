"""Mark a Hub encoder with the CLI's defaults, and measure the cost, the fidelity and the p-value.

    python benchmarks/marking.py timm/resnet18.a1_in1k --modality image --data DATA --work WORK \\
        --keys 2 --controls

Keys are random. Each result is one JSON line on stdout. Copies are cached in WORK.
"""

from itertools import product

import numpy as np
import torch
from arguments import add_copy_options, build_model_parser
from marked_copies import download_original, get_or_create_copies, verify_suspect
from reporting import print_json_line
from tasks import DEFAULT_TASKS, TASK_LOADERS
from thief import load_backbone, train_linear_probe

import sslwm


def compute_fidelity(original_features: np.ndarray, marked_features: np.ndarray) -> dict:
    """Compare two (samples, feature_dim) arrays.

    A sample is disturbed if its squared error exceeds the total variance of the original features.
    """
    cosines = torch.cosine_similarity(torch.tensor(original_features), torch.tensor(marked_features))
    relative_errors = np.square(marked_features - original_features).sum(1) / original_features.var(0).sum()
    return {
        "cosine": round(float(cosines.mean()), 5),
        "min_cosine": round(float(cosines.min()), 3),
        "disturbed": f"{(relative_errors > 1).sum()} of {len(relative_errors)}",
    }


def main() -> None:
    parser = build_model_parser(__doc__)
    add_copy_options(parser)
    parser.add_argument("--tasks", nargs="*", help="default: the first two tasks of the modality")
    parser.add_argument(
        "--controls", action="store_true", help="also verify the original, and the copy with another key"
    )
    parser.add_argument(
        "--budgets", type=int, nargs="*", default=[], help="additional query budgets, each with both pools"
    )
    arguments = parser.parse_args()

    task_names = DEFAULT_TASKS[arguments.modality] if arguments.tasks is None else arguments.tasks
    copies = get_or_create_copies(arguments, task_names)
    original_directory = download_original(arguments.model)
    for task_name in task_names:
        task = TASK_LOADERS[arguments.modality][task_name](arguments.data, arguments.work)
        original = train_linear_probe(load_backbone(original_directory), task)
        class_count = len(np.unique(task.train_labels))
        print_json_line(task=task_name, thief="original", classes=class_count, accuracy=original.accuracy)
        for key_index, (copy_directory, key) in enumerate(copies):
            row = {"task": task_name, "key": key_index}
            marked = train_linear_probe(load_backbone(copy_directory), task)
            print_json_line(
                **row,
                thief="frozen",
                accuracy=marked.accuracy,
                **compute_fidelity(original.task_features, marked.task_features),
                **verify_suspect(marked.predict, key, task),
            )
            for budget, reserve in product(arguments.budgets, (False, True)):
                verdict = verify_suspect(marked.predict, key, task, budget=budget, reserve=reserve)
                print_json_line(**row, thief="frozen", reserve=reserve, **verdict)
            if arguments.controls:
                print_json_line(**row, thief="original", **verify_suspect(original.predict, key, task))
                other_key = (
                    copies[key_index - 1].key if len(copies) > 1 else sslwm.Key.generate("Other owner")
                )
                print_json_line(
                    **row, thief="another key's", **verify_suspect(marked.predict, other_key, task)
                )


if __name__ == "__main__":
    main()
