"""Fine-tune all layers of the marked copies and of the original with AdamW, then verify each copy.

    python benchmarks/fine_tuning.py timm/resnet18.a1_in1k --modality image --data DATA --work WORK \\
        --task gtsrb --rate 1e-3 --epochs 30 --keys 3

Runs with the same seed share the head initialization and the batches. Each result is one JSON line on stdout.
"""

import torch
from arguments import add_copy_options, build_model_parser
from marked_copies import download_original, get_or_create_copies, verify_suspect
from reporting import print_json_line
from tasks import TASK_DATASETS, TASK_LOADERS
from thief import DEFAULT_IMAGE_SIZE, compute_accuracy_percent, fine_tune_classifier, load_backbone


def main() -> None:
    parser = build_model_parser(__doc__)
    add_copy_options(parser)
    parser.add_argument("--task", choices=TASK_DATASETS, required=True)
    parser.add_argument("--rate", type=float, required=True, help="learning rate")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--rows", type=int, help="maximum number of training samples")
    parser.add_argument("--input-size", type=int, default=DEFAULT_IMAGE_SIZE, help="image size in pixels")
    parser.add_argument("--only", nargs="+", help='key indices, or "original"; default: all')
    parser.add_argument("--seed", type=int, default=0, help="seed of the head, the batches and dropout")
    arguments = parser.parse_args()

    copies = {
        str(index): copy for index, copy in enumerate(get_or_create_copies(arguments, [arguments.task]))
    }
    task = TASK_LOADERS[arguments.modality][arguments.task](arguments.data, arguments.work)
    task = task.truncate(arguments.rows)
    directories = {name: copy.directory for name, copy in copies.items()}
    directories["original"] = download_original(arguments.model)
    for name in arguments.only or directories:
        backbone = load_backbone(directories[name], arguments.input_size)
        torch.manual_seed(arguments.seed)
        classifier = fine_tune_classifier(backbone, task, arguments.rate, arguments.epochs)
        accuracy = compute_accuracy_percent(classifier.predict(task.test_samples), task.test_labels)
        verdict = verify_suspect(classifier.predict, copies[name].key, task) if name in copies else {}
        print_json_line(task=arguments.task, model=name, seed=arguments.seed, accuracy=accuracy, **verdict)


if __name__ == "__main__":
    main()
