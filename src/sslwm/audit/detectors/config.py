"""The compute budget of the backdoor detectors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DetectorConfig:
    """Run time is about linear in each field. The field names are stored in `audit.json`, under `effort`.

    Attributes:
        steps: Optimizer steps of one trigger inversion, and of MNTD's meta-classifier.
        batch: Images per trigger in one inversion step.
        labels: Maximum number of labels that Neural Cleanse and ABS search.
        neurons: Number of neurons for which ABS inverts a trigger.
        starts: Number of random initializations of DECREE.
        inputs: Number of test samples, each scored both clean and stamped. The reference set has twice
            as many training samples.
        shadow_models: Number of MNTD's shadow models, half of them trojaned.
    """

    steps: int = 80
    batch: int = 4
    labels: int = 10
    neurons: int = 10
    starts: int = 2
    inputs: int = 200
    shadow_models: int = 128


QUICK_CONFIG = DetectorConfig()
