"""Create five copies with one random key, verify a classifier built on each, and print the attribution.

python benchmarks/licensees.py sentence-transformers/all-MiniLM-L6-v2 --modality text \\
    --data DATA --work WORK
"""

import tempfile
from pathlib import Path

from arguments import build_model_parser, create_model_work_directory
from marked_copies import VERIFICATION_SAMPLE_COUNT, get_shadow_paths, run_embed_command
from reporting import print_json_line
from tasks import DEFAULT_TASKS, SHADOW_DATASETS, TASK_LOADERS
from thief import load_backbone, train_linear_probe

import sslwm

LICENSEE_COUNT = 5


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--modality", choices=TASK_LOADERS, required=True)
    arguments = parser.parse_args()
    load_task = TASK_LOADERS[arguments.modality][DEFAULT_TASKS[arguments.modality][0]]
    task = load_task(arguments.data, arguments.work)
    shadow_paths = get_shadow_paths(arguments.data, SHADOW_DATASETS[arguments.modality])
    with tempfile.TemporaryDirectory(dir=create_model_work_directory(arguments)) as temporary_directory:
        key, key_path = sslwm.Key.generate("Benchmark"), Path(temporary_directory, "owner.key")
        key.save(key_path)
        for licensee in (f"Licensee {index}" for index in range(LICENSEE_COUNT)):
            copy_directory = Path(temporary_directory, licensee)
            cost = run_embed_command(arguments.model, key_path, shadow_paths, copy_directory, licensee)
            probe = train_linear_probe(load_backbone(copy_directory), task)
            verdict = sslwm.verify(probe.predict, key, samples=task.test_samples[:VERIFICATION_SAMPLE_COUNT])
            attributed_to = [copy.licensee for copy in verdict.copies]
            print_json_line(leaked=licensee, attributed_to=attributed_to, p=verdict.p_value, **cost._asdict())


if __name__ == "__main__":
    main()
