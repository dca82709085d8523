"""Load and validate an audit's inputs: the copy, the reference models and the task."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.resizing import resize_encoder
from sslwm.audit.selection import Selection
from sslwm.audit.settings import AuditOptions, OptionOverrides, resolve_options
from sslwm.audit.task import Task, count_distinct_samples, find_task_modality, read_task
from sslwm.audit.threat_model import ReferenceRole
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.protocol import Encoder
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes
from sslwm.keys.key import Key
from sslwm.keys.ledger import Copy
from sslwm.lineup.plan import MIN_SAMPLES


@dataclass(frozen=True)
class AuditConfig:
    """The arguments of `sslwm audit`.

    Attributes:
        copy_path: The marked copy's directory or checkpoint file.
        original, second_copy, student: Reference models, as paths or Hub names.
        model_options: How to load all of the models.
    """

    copy_path: Path
    task_directory: Path
    output_directory: Path
    selection: Selection = field(default_factory=Selection)
    original: str | Path | None = None
    second_copy: Path | None = None
    student: str | Path | None = None
    model_options: ModelOptions = field(default_factory=ModelOptions)
    overrides: OptionOverrides = field(default_factory=OptionOverrides)

    @property
    def references(self) -> dict[ReferenceRole, str | Path]:
        names: dict[ReferenceRole, str | Path | None] = {
            "original": self.original,
            "second_copy": self.second_copy,
            "student": self.student,
        }
        return {role: name for role, name in names.items() if name}


@dataclass(frozen=True)
class LoadedModel:
    """An encoder and its identity.

    Attributes:
        digest: The SHA-256 hex digest of its files, and of the options that select a network in them.
        ledger_entry: The ledger's record of it, if it is a marked copy.
    """

    name: str
    encoder: Encoder
    digest: str
    ledger_entry: Copy | None


@dataclass(frozen=True)
class AuditInputs:
    """`model_options` select the audited tower of a two-tower model."""

    copy: LoadedModel
    references: dict[ReferenceRole, LoadedModel]
    task: Task
    options: AuditOptions
    model_options: ModelOptions


def load_inputs(config: AuditConfig, key: Key) -> AuditInputs:
    """Load the models and the task, and raise SslwmError if they do not fit together."""
    if not config.copy_path.exists():
        raise SslwmError(f"There is no model at {config.copy_path}. Give the directory that `embed` wrote.")
    task_modality = find_task_modality(config.task_directory)
    copy = _load_model(config.copy_path, replace(config.model_options, modality=task_modality), key)
    model_options = replace(config.model_options, modality=copy.encoder.modality)
    references = {role: _load_model(name, model_options, key) for role, name in config.references.items()}
    options = resolve_options(copy.encoder, config.overrides)
    task = read_task(config.task_directory, options.train_limit, options.test_limit, copy.encoder.modality)
    for model in (copy, *references.values()):
        if model.encoder.modality != task.modality:
            raise SslwmError(
                f"{model.name} reads {model.encoder.modality}, but the task's inputs are {task.modality}. "
                "Give models and a task of one modality."
            )
    for role, model in references.items():
        if role != "student":
            _validate_related_model(model, role, copy)
    if (distinct_count := count_distinct_samples(task.test)) < MIN_SAMPLES:
        raise SslwmError(
            f"A line-up needs at least {MIN_SAMPLES} different test inputs, and there are {distinct_count}. "
            "Give 200 or more if you can."
        )
    if "original" in references:
        references.setdefault("student", references["original"])
    return AuditInputs(copy, references, task, options, model_options)


def apply_input_size(encoder: Encoder, options: AuditOptions) -> Encoder:
    """Return `encoder` at `options.input_size`, or unchanged if that is None."""
    try:
        return resize_encoder(encoder, options.input_size) if options.input_size else encoder
    except Inapplicable as error:
        raise SslwmError(f"{error} Leave out --input-size.") from None


def _load_model(name: str | Path, options: ModelOptions, key: Key) -> LoadedModel:
    """Of two towers, load the one that the ledger records as marked, or else that of `options.modality`."""
    source = open_model(name, options)
    file_digests = source.compute_file_digests()
    # One checkpoint file can hold several networks, and does not record its architecture or preprocessing.
    checkpoint_options = (options.architecture, options.prefix) if Path(name).expanduser().is_file() else ()
    digest = hash_bytes(repr((sorted(file_digests.items()), checkpoint_options)).encode())
    ledger_entry = key.ledger.find_copy(file_digests.values()) if key.path else None
    if ledger_entry and ledger_entry.modality not in (None, options.modality):
        source = open_model(name, replace(options, modality=ledger_entry.modality))
    return LoadedModel(source.name, source.load(), digest, ledger_entry)


def _validate_related_model(model: LoadedModel, role: ReferenceRole, copy: LoadedModel) -> None:
    """Raise SslwmError if `model` cannot be the original of `copy`, or a second copy of that original."""
    copy_shapes, model_shapes = (
        {name: tensor.shape for name, tensor in encoder.state_dict().items()}
        for encoder in (copy.encoder, model.encoder)
    )
    if copy_shapes != model_shapes:
        raise SslwmError(
            f"{model.name} does not have the tensors of {copy.name}. Give the same architecture."
        )
    if model.digest == copy.digest or (model.ledger_entry and model.ledger_entry == copy.ledger_entry):
        raise SslwmError(f"{model.name} is the audited copy itself. Give another model, or leave it out.")
    if role == "original" and model.ledger_entry:
        raise SslwmError(
            f"--original {model.name} is marked: the ledger records it as copy {model.ledger_entry.index}. "
            "Give the unmarked model, or pass this one as --second-copy."
        )
