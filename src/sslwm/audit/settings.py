"""The options and input digests on which an audit's results depend. Field names are stored in audit.json."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

from pydantic import BaseModel, Field, ValidationError
from torch import nn

from sslwm.audit.detectors.config import QUICK_CONFIG, DetectorConfig
from sslwm.audit.resizing import MIN_IMAGE_SIZE
from sslwm.encoders.protocol import Encoder
from sslwm.errors import SslwmError
from sslwm.lineup.plan import DEFAULT_BUDGET, MAX_BUDGET

MAX_LEARNING_RATE = 1
_MAX_IMAGE_SIZE = 1024


class AuditOptions(BaseModel, frozen=True):
    """The values of the command-line options of the same names."""

    train_limit: int = Field(default=1000, ge=2)
    test_limit: int = Field(default=500, ge=1)
    epochs: int = Field(default=2, ge=1)
    batch_size: int = Field(ge=2)
    learning_rate: tuple[Annotated[float, Field(gt=0, le=MAX_LEARNING_RATE)], ...] = Field(min_length=1)
    input_size: int | None = Field(default=None, ge=MIN_IMAGE_SIZE, le=_MAX_IMAGE_SIZE)
    budget: int = Field(default=DEFAULT_BUDGET, ge=1, le=MAX_BUDGET)
    seed: int = Field(default=0, ge=0)


class OptionOverrides(TypedDict, total=False):
    """Unvalidated fields of AuditOptions. An absent field or None selects the default."""

    train_limit: int | None
    test_limit: int | None
    epochs: int | None
    batch_size: int | None
    learning_rate: Sequence[float] | None
    input_size: int | None
    budget: int | None
    seed: int | None


_TEXT_DEFAULTS = OptionOverrides(batch_size=32, learning_rate=(3e-5, 1e-4, 3e-4))
_IMAGE_DEFAULTS = OptionOverrides(batch_size=16, learning_rate=(1e-5, 3e-5, 1e-4))
_BATCH_NORM_IMAGE_DEFAULTS = OptionOverrides(batch_size=16, learning_rate=(3e-4, 1e-3, 3e-3))


def resolve_options(encoder: Encoder, overrides: OptionOverrides) -> AuditOptions:
    """Validate `overrides`, and complete them with the defaults for this kind of encoder."""
    if encoder.modality == "text":
        defaults = _TEXT_DEFAULTS
    elif any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules()):
        defaults = _BATCH_NORM_IMAGE_DEFAULTS
    else:
        defaults = _IMAGE_DEFAULTS
    values = {**defaults, **{name: value for name, value in overrides.items() if value is not None}}
    try:
        options = AuditOptions.model_validate(values, extra="forbid")
    except ValidationError as error:
        first_error = error.errors()[0]
        option = _format_option(str(first_error["loc"][0]))
        raise SslwmError(f"{option} cannot be {first_error['input']}. {first_error['msg']}.") from None
    return options.model_copy(update={"learning_rate": tuple(sorted(set(options.learning_rate)))})


class AuditSettings(BaseModel, frozen=True):
    """An audit directory is continued only under the same settings.

    Attributes:
        inputs: A SHA-256 hex digest for the copy, the key, the task and each reference model.
        choices: The options, with their defaults resolved.
        precision: The dtype of the encoders' forward passes.
        release: The version of sslwm.
        effort: The detectors' hyperparameters.
    """

    inputs: dict[str, str]
    choices: AuditOptions
    precision: str
    release: str
    effort: DetectorConfig = QUICK_CONFIG

    def list_differences(self, requested: AuditSettings) -> list[str]:
        """Describe each setting, other than the release, that `requested` changes.

        A reference model that only one side has is no difference: its attacks were skipped, or are finished.
        """
        differences = [
            f"the {role.replace('_', ' ')} is a different one"
            for role, digest in self.inputs.items()
            if requested.inputs.get(role, digest) != digest
        ]
        stored_values, requested_values = self._label_values(), requested._label_values()
        return differences + [
            f"{label} was {stored_values[label]} and is now {value}"
            for label, value in requested_values.items()
            if stored_values[label] != value
        ]

    def _label_values(self) -> dict[str, object]:
        options = {_format_option(name): value for name, value in self.choices}
        return options | {"the precision": self.precision, "the detector configuration": self.effort}


def _format_option(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")
