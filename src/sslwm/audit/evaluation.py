"""Run an attack, and measure its accuracy drop and the evidence that remains for the owner."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sslwm.audit.results import AttackResult, Dispute, Evidence
from sslwm.audit.settings import AuditOptions
from sslwm.audit.task import count_distinct_samples
from sslwm.audit.threat_model import REFUSAL_LABEL, Attack, Predict, Thief
from sslwm.cases.verify import verify
from sslwm.keys.key import Key
from sslwm.lineup.diagnostics import ReasonCode
from sslwm.lineup.plan import MIN_SAMPLES
from sslwm.prng import HmacPrng
from sslwm.training.downstream import compute_accuracy

# Large, so that the classifier can sort texts by length and pad little.
_QUERY_BATCH_SIZE = 512


def seed_step(seed: int, step_name: str) -> None:
    """Seed torch from the audit's `seed` and `step_name`, so that no step depends on the steps before it."""
    torch.manual_seed(HmacPrng(str(seed).encode(), step_name).next_int(2**62))


@dataclass(frozen=True)
class AttackEvaluator:
    """`key` is the owner's, and `baseline_predictions` are `thief.classifier`'s labels of the test split."""

    thief: Thief
    key: Key
    options: AuditOptions
    baseline_predictions: list[int]

    def evaluate(self, attack: Attack) -> AttackResult:
        start_time, task = time.process_time(), self.thief.task
        seed_step(self.options.seed, attack.name)
        service = attack.run(self.thief)
        predictions = service.predict_test_split(task)
        was_correct = torch.tensor(self.baseline_predictions) == task.test_labels
        is_correct = torch.tensor(predictions) == task.test_labels
        paired_differences = was_correct.double() - is_correct.double()
        evidence, dispute = self._collect_evidence(service.predict, self.key), None
        if service.thief_key:
            dispute = Dispute(
                on_thief_model=self._collect_evidence(service.predict, service.thief_key),
                on_owner_model=self._collect_evidence(self.thief.classifier.predict, service.thief_key),
            )
        return AttackResult(
            name=attack.name,
            summary=attack.summary,
            detail=service.detail,
            accuracy=compute_accuracy(predictions, task.test_labels),
            accuracy_drop=float(paired_differences.mean()),
            drop_error=float(paired_differences.std()) / len(paired_differences) ** 0.5,
            cpu_seconds=round(time.process_time() - start_time, 1),
            dispute=dispute,
            **dict(evidence),
        )

    def _collect_evidence(self, predict: Predict, key: Key) -> Evidence:
        task, options = self.thief.task, self.options

        def answer_queries(samples: Sequence[Any]) -> list[int | None]:
            return [None if label == REFUSAL_LABEL else label for label in predict(samples)]

        # Without `out`, `verify` records no attempt.
        verify_on = partial(
            verify,
            answer_queries,
            key,
            budget=options.budget,
            seed=options.seed,
            batch_size=_QUERY_BATCH_SIZE,
        )
        verdict = verify_on(samples=task.test)
        if (
            verdict.reason_code is ReasonCode.INSENSITIVE
            and count_distinct_samples(task.train) >= MIN_SAMPLES
        ):
            # An owner would retry with `--fresh`, on inputs that the suspect cannot have cached.
            retry_verdict = verify_on(samples=task.train, fresh=True)
            if retry_verdict.outcome == "detected":
                verdict = retry_verdict
        return Evidence.model_validate(verdict.model_dump())
