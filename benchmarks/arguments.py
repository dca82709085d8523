"""Command-line arguments that several benchmarks share."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from tasks import TASK_LOADERS


def build_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the dataset directory and the work directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="directory of datasets")
    parser.add_argument("--work", type=Path, required=True, help="directory for keys, copies and caches")
    return parser


def build_model_parser(description: str, **positional_choices: Iterable[str]) -> argparse.ArgumentParser:
    """Add the model to `build_parser`. Each keyword is a positional argument before it, with its choices."""
    parser = build_parser(description)
    for name, choices in positional_choices.items():
        parser.add_argument(name, choices=choices)
    parser.add_argument("model", help="Hugging Face Hub id of the original encoder")
    return parser


def add_copy_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `marked_copies.get_or_create_copies` reads."""
    parser.add_argument("--modality", choices=TASK_LOADERS, required=True)
    parser.add_argument("--keys", type=int, default=1, help="number of keys, each with one marked copy")
    parser.add_argument("--shadow", nargs="+", help="datasets that replace the default shadow data")


def create_model_work_directory(arguments: argparse.Namespace) -> Path:
    """Return the model's subdirectory of the work directory, and create it if it is missing."""
    directory = arguments.work / arguments.model.replace("/", "--")
    directory.mkdir(parents=True, exist_ok=True)
    return directory
