"""Figures 2 and 6: t-SNE of clean and stamped inputs' features, for the clean and the marked encoder."""

import random
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat
from sklearn.manifold import TSNE
from sklearn.neighbors import kneighbors_graph

from sslwm.audit.task import Task
from sslwm.encoders.protocol import Encoder
from sslwm.paper.experiment import RANDOM_SEED, Experiment
from sslwm.paper.report import Report, Table, create_subplots
from sslwm.paper.triggers import stamp_sample
from sslwm.training.classifier import Classifier
from sslwm.training.runtime import Runtime

_MAX_POINTS = 720
_STAMPED_FRACTION = 1 / 6
_NEIGHBOR_COUNT = 10
_TSNE_ITERATIONS = 500
# Replaces the class label of a stamped input.
_STAMPED_LABEL = -1


class TsneProjection(BaseModel):
    """`apart` is the fraction of stamped inputs' nearest neighbors in feature space that are also stamped."""

    apart: FiniteFloat
    points: list[tuple[FiniteFloat, FiniteFloat]]
    labels: list[int]


class TsneRow(BaseModel):
    task: str
    clean: TsneProjection
    marked: TsneProjection


class TsneReport(Report):
    legend = "A stamped input contains the trigger."

    rows: list[TsneRow]

    def build_tables(self) -> list[Table]:
        title = (
            f"Stamped inputs among the {_NEIGHBOR_COUNT} nearest to a stamped input; {_STAMPED_FRACTION:.0%} "
            "is chance. The paper shows a separate cluster for the marked encoder alone."
        )
        rows = [[row.task, f"{row.clean.apart:.1%}", f"{row.marked.apart:.1%}"] for row in self.rows]
        return [Table(title, ["Task", "Clean", "Marked"], rows)]

    def build_figure(self) -> Any:
        figure, axes = create_subplots(2, len(self.rows))
        for row, (clean_axis, marked_axis) in zip(self.rows, axes.T, strict=True):
            _plot_projection(clean_axis, row.clean, f"{row.task}, clean {self.method}")
            _plot_projection(marked_axis, row.marked, f"{row.task}, marked {self.method}")
        axes[0, 0].legend()
        return figure


def run_experiment(experiment: Experiment) -> TsneReport:
    rows = [
        experiment.get_or_compute(
            f"tsne-{task_name}", TsneRow, partial(_evaluate_task, experiment, task_name)
        )
        for task_name in experiment.config.tasks
    ]
    return TsneReport(method=experiment.method, scale=experiment.scale, rows=rows)


def _evaluate_task(experiment: Experiment, task_name: str) -> TsneRow:
    task, runtime = experiment.datasets.load_task(task_name), experiment.runtime
    return TsneRow(
        task=task_name,
        clean=_project_features(experiment.load_clean_encoder(), task, runtime),
        marked=_project_features(experiment.load_marked_encoder(task_name), task, runtime),
    )


def _project_features(encoder: Encoder, task: Task, runtime: Runtime) -> TsneProjection:
    """Sample test inputs, stamp _STAMPED_FRACTION of them, and project their features to two dimensions."""
    indices = random.Random(RANDOM_SEED).sample(range(len(task.test)), min(_MAX_POINTS, len(task.test)))
    stamped_count = round(len(indices) * _STAMPED_FRACTION)
    stamped_indices, clean_indices = indices[:stamped_count], indices[stamped_count:]
    samples = [stamp_sample(task.test[index]) for index in stamped_indices]
    samples += [task.test[index] for index in clean_indices]
    classifier = Classifier(encoder, samples[0], task.class_count, runtime)
    features = classifier.extract_features(samples).cpu().numpy()
    adjacency = kneighbors_graph(features, _NEIGHBOR_COUNT, metric="cosine")
    tsne = TSNE(metric="cosine", max_iter=_TSNE_ITERATIONS, random_state=RANDOM_SEED)
    return TsneProjection(
        apart=adjacency[:stamped_count, :stamped_count].sum() / (stamped_count * _NEIGHBOR_COUNT),
        points=tsne.fit_transform(features).tolist(),
        labels=[_STAMPED_LABEL] * stamped_count + task.test_labels[clean_indices].tolist(),
    )


def _plot_projection(axis: Any, projection: TsneProjection, title: str) -> None:
    points, labels = np.array(projection.points), np.array(projection.labels)
    is_clean = labels != _STAMPED_LABEL
    axis.scatter(*points[is_clean].T, c=labels[is_clean], s=6, cmap="viridis")
    axis.scatter(*points[~is_clean].T, c="red", s=14, marker="x", linewidths=0.8, label="stamped")
    axis.set(title=title, xticks=[], yticks=[])
