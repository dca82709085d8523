"""Watermark an encoder, train classifiers on the marked copy and on the original, and verify both."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import accuracy_score

from sslwm.cases.schema import Verdict
from sslwm.cases.verify import verify
from sslwm.constants import LIVE_SIZE, POOL_SIZE, Modality
from sslwm.demo.tasks import DemoTask, build_image_task, build_text_task
from sslwm.embedding.embed import embed
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.keys.key import Key
from sslwm.training.downstream import FROZEN_CONFIG, train_downstream
from sslwm.training.runtime import Runtime

# The task's remaining inputs are the test split, and the samples for verification.
TRAIN_SAMPLE_COUNT = 600
# A third of the default budget, which is sufficient for a frozen encoder.
QUERY_BUDGET = 700
_TRAINING_SEED = 0
_OUTPUT_WIDTH = 100

_KEY_EXPLANATION = (
    "The owner creates a key: a secret from which {pool_size} triggers are derived. A trigger is {trigger}, "
    "and stamping adds it to an input."
)
_TRIGGER_DESCRIPTIONS = {"text": "a set of words", "image": "a small patch"}
_EMBED_EXPLANATION = (
    "The owner marks {model} for a licensee, the customer who receives the copy. The copy responds to "
    "{live_size} of the triggers, its live set; the others are decoys. Marking uses shadow data: unlabelled "
    "inputs that need not resemble any later task. A release check then tests that the mark works and that "
    "outputs on ordinary inputs are preserved."
)
_VERIFY_EXPLANATION = (
    "The owner now tests two suspects: classifiers that may be built on the copy, and that return only "
    "labels. Each test is a line-up: it ranks all {pool_size} triggers by their effect on the labels, and "
    "then checks whether the live set ranks above the decoys. p bounds the probability of such a result for "
    "a suspect that is not built on the copy. The evidence is saved in a directory called a case."
)


def run_demo(
    modality: Modality, output_directory: Path, log_message: Callable[[str], None]
) -> Iterator[Verdict]:
    """Yield the verdict on the thief's classifier, and then the verdict on the innocent party's.

    Writes demo.key, the marked copy in marked/, and the cases in thief/ and innocent/.
    """

    def log_paragraph(text: str) -> None:
        log_message("\n" + textwrap.fill(text, _OUTPUT_WIDTH, break_on_hyphens=False))

    task = build_text_task() if modality == "text" else build_image_task()
    log_paragraph(_KEY_EXPLANATION.format(pool_size=POOL_SIZE, trigger=_TRIGGER_DESCRIPTIONS[modality]))
    key = Key.generate("Demo owner")
    key.save(output_directory / "demo.key")

    log_paragraph(_EMBED_EXPLANATION.format(model=task.model, live_size=LIVE_SIZE))
    marked_directory = output_directory / "marked"
    embed(task.model, key, task.shadow, "Demo licensee", marked_directory)

    log_paragraph(_VERIFY_EXPLANATION.format(pool_size=POOL_SIZE))
    test_inputs, test_labels = task.inputs[TRAIN_SAMPLE_COUNT:], task.labels[TRAIN_SAMPLE_COUNT:]
    for case_name, model, description in (
        ("thief", marked_directory, "A thief, who has obtained the licensee's copy,"),
        ("innocent", task.model, "An innocent party, who has only the unmarked original,"),
    ):
        predict = train_suspect(model, task)
        accuracy = accuracy_score(test_labels, predict(test_inputs))
        log_paragraph(f"{description} trains a classifier of {task.name}: accuracy {accuracy:.1%}.")
        case_directory = output_directory / case_name
        yield verify(predict, key, test_inputs, budget=QUERY_BUDGET, out=case_directory)
        log_message(f"Report: {case_directory / 'report.html'}")


def train_suspect(model: str | Path, task: DemoTask) -> Callable[[Sequence[Any]], list[str]]:
    """Train a linear probe on the frozen `model`, and return a function from inputs to class names."""
    class_names = sorted(set(task.labels))
    labels = torch.tensor([class_names.index(label) for label in task.labels[:TRAIN_SAMPLE_COUNT]])
    runtime = Runtime()
    encoder = open_model(model, ModelOptions()).load().to(runtime.device)
    torch.manual_seed(_TRAINING_SEED)
    classifier = train_downstream(
        encoder, task.inputs[:TRAIN_SAMPLE_COUNT], labels, len(class_names), FROZEN_CONFIG, runtime
    )
    return lambda inputs: [class_names[index] for index in classifier.predict(inputs)]
