"""Watermark a pre-trained encoder, and prove through labels alone that a model is built on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sslwm.hub_timeouts import cap_hub_timeouts

if TYPE_CHECKING:
    from sslwm.cases.recheck import recheck
    from sslwm.cases.schema import Verdict
    from sslwm.cases.verify import verify
    from sslwm.comparison.fidelity import fidelity
    from sslwm.comparison.results import FidelityResult
    from sslwm.embedding.embed import MarkedCopy, embed
    from sslwm.errors import SslwmError
    from sslwm.keys.key import Key
    from sslwm.pretraining.loader import StampedLoader
    from sslwm.pretraining.loss import WatermarkLoss
    from sslwm.scanning.results import ScanResult
    from sslwm.scanning.scan import scan

__all__ = [
    "FidelityResult",
    "Key",
    "MarkedCopy",
    "ScanResult",
    "SslwmError",
    "StampedLoader",
    "Verdict",
    "WatermarkLoss",
    "embed",
    "fidelity",
    "recheck",
    "scan",
    "verify",
]

cap_hub_timeouts()

# Imported on first attribute access, so that `import sslwm` is fast and never imports torch.
_DEFINING_MODULES = {
    "Key": "sslwm.keys.key",
    "MarkedCopy": "sslwm.embedding.embed",
    "embed": "sslwm.embedding.embed",
    "FidelityResult": "sslwm.comparison.results",
    "fidelity": "sslwm.comparison.fidelity",
    "SslwmError": "sslwm.errors",
    "StampedLoader": "sslwm.pretraining.loader",
    "WatermarkLoss": "sslwm.pretraining.loss",
    "Verdict": "sslwm.cases.schema",
    "recheck": "sslwm.cases.recheck",
    "ScanResult": "sslwm.scanning.results",
    "scan": "sslwm.scanning.scan",
    "verify": "sslwm.cases.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'sslwm' has no attribute {name!r}")
    return getattr(import_module(_DEFINING_MODULES[name]), name)
