"""The detector registry, and the runner that applies detectors to the marked model and to both controls."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from sslwm.audit.detectors.abs import ABS_RULE, run_abs
from sslwm.audit.detectors.backdoor_injection import BackdooredModel, inject_badencoder, inject_badnets
from sslwm.audit.detectors.beatrix import run_beatrix
from sslwm.audit.detectors.decree import DECREE_RULE, run_decree
from sslwm.audit.detectors.februus import run_februus
from sslwm.audit.detectors.lof import run_lof_on_clean_data, run_lof_on_traffic
from sslwm.audit.detectors.metrics import DETECTION_RATE_RULE
from sslwm.audit.detectors.mntd import MNTD_RULE, run_mntd
from sslwm.audit.detectors.neural_cleanse import NEURAL_CLEANSE_RULE, run_neural_cleanse
from sslwm.audit.detectors.onion import ONION_RULE, run_onion
from sslwm.audit.detectors.results import DetectorResult, Inapplicable, Reading, Role, compute_conclusion
from sslwm.audit.detectors.target_model import StampFunction, TargetModel, Trial, fork_seeded_rng
from sslwm.constants import Modality
from sslwm.training.classifier import Classifier


@dataclass(frozen=True)
class Detector:
    """A registry entry.

    Attributes:
        title: Display name.
        rule: One sentence that describes the decision rule.
        run: Analyzes one classifier. It raises `Inapplicable` to be skipped.
        modality: The only supported modality, or None if both are supported.
        inject_backdoor: Builds the positive control: a backdoor of the type that the detector targets.
    """

    title: str
    rule: str
    run: Callable[[Trial], Reading]
    modality: Modality | None = None
    inject_backdoor: Callable[[TargetModel], BackdooredModel] = inject_badnets

    def supports(self, modality: Modality) -> bool:
        return self.modality in (None, modality)


DETECTORS = {
    "neural-cleanse": Detector("Neural Cleanse", NEURAL_CLEANSE_RULE, run_neural_cleanse, "image"),
    "abs": Detector("ABS", ABS_RULE, run_abs, "image"),
    "decree": Detector("DECREE", DECREE_RULE, run_decree, "image", inject_badencoder),
    "mntd": Detector("MNTD", MNTD_RULE, run_mntd, "image"),
    "beatrix": Detector("Beatrix", DETECTION_RATE_RULE, run_beatrix),
    "februus": Detector("Februus", DETECTION_RATE_RULE, run_februus, "image"),
    "lof-clean": Detector("LOF fitted on clean data", DETECTION_RATE_RULE, run_lof_on_clean_data),
    "lof-traffic": Detector("LOF fitted on traffic", DETECTION_RATE_RULE, run_lof_on_traffic),
    "onion": Detector("ONION", ONION_RULE, run_onion, "text"),
}


def run_detectors(
    marked: TargetModel, unmarked: Classifier, stamp: StampFunction, names: Iterable[str] = DETECTORS
) -> Iterator[DetectorResult]:
    """Yield the result of each detector in `names`. A result does not depend on the other detectors."""
    control = marked.get_or_compute(TargetModel.with_classifier, unmarked)
    trials: dict[Role, Trial] = {
        "marked": Trial(marked, stamp, control),
        "unmarked": Trial(control, stamp, control),
    }
    modality = marked.task.modality
    for name in names:
        detector, start_time = DETECTORS[name], time.process_time()
        build_result = partial(DetectorResult, name=name, title=detector.title, rule=detector.rule)
        try:
            if not detector.supports(modality):
                raise Inapplicable(f"It supports only {detector.modality} tasks, not {modality} tasks.")
            # These trials run first, so that no backdoor is trained for an inapplicable detector.
            readings = {role: _run_detector(detector, trial) for role, trial in trials.items()}
            backdoored = control.get_or_compute(detector.inject_backdoor)
            readings["planted"] = _run_detector(detector, backdoored.trial)
        except Inapplicable as error:
            yield build_result(outcome="skipped", summary=str(error))
            continue
        conclusion = compute_conclusion(readings, backdoored.metrics)
        yield build_result(
            outcome=conclusion.outcome,
            summary=conclusion.summary,
            readings=readings,
            backdoor=backdoored.metrics,
            cpu_seconds=time.process_time() - start_time,
        )


def _run_detector(detector: Detector, trial: Trial) -> Reading:
    with fork_seeded_rng():
        return detector.run(trial)
