"""Shadow data from one domain against several. The paper argues for several, but does not measure it."""

from functools import partial

from pydantic import BaseModel

from sslwm.encoders.protocol import Encoder
from sslwm.paper.experiment import Experiment
from sslwm.paper.metrics import METRIC_DEFINITIONS, TimedMetrics
from sslwm.paper.report import Report, Table, format_boolean


class ShadowAblationRow(BaseModel):
    task: str
    shadow_domains: list[str]
    marked: TimedMetrics


class ShadowAblationReport(Report):
    legend = f"Shadow data is the unlabeled data that watermark training stamps. {METRIC_DEFINITIONS}"

    rows: list[ShadowAblationRow]

    def build_tables(self) -> list[Table]:
        rows = [
            [
                row.task,
                ", ".join(row.shadow_domains),
                *row.marked.format_cells(),
                format_boolean(row.marked.is_watermark_detected),
            ]
            for row in self.rows
        ]
        columns = ["Task", "Shadow data", "Accuracy", "Index", "Collapse", "Shows the mark"]
        return [Table("One domain against several. The paper has no results for one.", columns, rows)]


def run_experiment(experiment: Experiment) -> ShadowAblationReport:
    """Evaluate each task with its default shadow domains, then with each other task as the only domain."""

    def load_single_domain_encoder(domain: str) -> Encoder:
        return experiment.load_marked_objective([domain]).objective.encoder

    rows = []
    for task_name in experiment.config.tasks:
        domains = experiment.get_shadow_domains(task_name)
        metrics = experiment.evaluate_marked_encoder(task_name)
        rows.append(ShadowAblationRow(task=task_name, shadow_domains=list(domains), marked=metrics))
        for domain in domains:
            if domain in experiment.config.tasks:
                load_encoder = partial(load_single_domain_encoder, domain)
                metrics = experiment.evaluate_encoder(f"marked-on-{domain}", load_encoder, task_name)
                rows.append(ShadowAblationRow(task=task_name, shadow_domains=[domain], marked=metrics))
    return ShadowAblationReport(method=experiment.method, scale=experiment.scale, rows=rows)
