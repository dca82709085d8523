"""False positives of the MAD test and the line-up on unmarked classifiers, over many owners."""

import random
from functools import partial

import numpy as np
from pydantic import BaseModel, FiniteFloat

from sslwm.cases.verify import verify
from sslwm.keys.key import SECRET_BYTES, Key
from sslwm.paper import mad
from sslwm.paper.experiment import Experiment
from sslwm.paper.report import Report, Table
from sslwm.paper.triggers import PATCH_COLOR_COUNT, PATCH_GRID_SIZE, stamp_sample
from sslwm.triggers.text import read_word_list


class FalsePositiveRow(BaseModel):
    """The results on one task. `mad_indices` and `p_values` have one entry for each owner."""

    task: str
    mad_accusations: int
    lineup_accusations: int
    lineup_inconclusive: int
    mad_indices: list[FiniteFloat]
    p_values: list[FiniteFloat]


class FalsePositiveReport(Report):
    legend = (
        "The MAD test accuses a model if one trigger lowers the entropy of its labels by more than 3 scaled "
        "median absolute deviations (the index). The line-up, which `sslwm verify` runs, ranks a key's "
        "triggers among decoys and gives a p-value."
    )

    owners: int
    rows: list[FalsePositiveRow]

    def build_tables(self) -> list[Table]:
        title = f"False accusations by {self.owners} owners. The paper implies 0.3% for its MAD test."
        rows = [
            [
                row.task,
                str(row.mad_accusations),
                f"{np.median(row.mad_indices):.1f}",
                str(row.lineup_accusations),
                str(row.lineup_inconclusive),
                f"{min(row.p_values):.2g}",
            ]
            for row in self.rows
        ]
        columns = ["Task", "MAD test", "Median index", "Line-up", "Inconclusive", "Smallest p"]
        return [Table(title, columns, rows)]


def run_experiment(experiment: Experiment, owner_count: int) -> FalsePositiveReport:
    rows = [
        experiment.get_or_compute(
            f"accusations-{task_name}",
            FalsePositiveRow,
            partial(_evaluate_task, experiment, task_name, owner_count),
            owner_count,
        )
        for task_name in experiment.config.tasks
    ]
    return FalsePositiveReport(
        method=experiment.method, scale=experiment.scale, owners=owner_count, rows=rows
    )


def _evaluate_task(experiment: Experiment, task_name: str, owner_count: int) -> FalsePositiveRow:
    """Test the clean classifier once for each owner: a random trigger for MAD, a random key for `verify`."""
    task = experiment.datasets.load_task(task_name)
    predict = experiment.train_classifier(experiment.load_clean_encoder(), task_name).predict
    clean_predictions = predict(task.test)
    index_sets = mad.sample_balanced_sets(task.test_labels.numpy())
    clean_label_sets = [np.take(clean_predictions, indices) for indices in index_sets]
    mad_indices, verdicts = [], []
    for owner_index in range(owner_count):
        rng = random.Random(owner_index)
        colors = tuple(rng.choices(range(PATCH_COLOR_COUNT), k=PATCH_GRID_SIZE**2))
        word = rng.choice(read_word_list())
        stamped_samples = [stamp_sample(task.test[index], colors, word) for index in index_sets[0]]
        mad_indices.append(mad.compute_mad_index(clean_label_sets, predict(stamped_samples)))
        key = Key(f"Owner {owner_index}", rng.randbytes(SECRET_BYTES))
        verdicts.append(verify(predict, key, task.test, seed=owner_index))
    return FalsePositiveRow(
        task=task_name,
        mad_accusations=sum(mad_index > mad.MAD_THRESHOLD for mad_index in mad_indices),
        lineup_accusations=sum(verdict.outcome == "detected" for verdict in verdicts),
        lineup_inconclusive=sum(verdict.outcome == "inconclusive" for verdict in verdicts),
        mad_indices=mad_indices,
        p_values=[verdict.p_value for verdict in verdicts],
    )
