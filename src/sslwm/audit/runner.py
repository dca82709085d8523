"""The audit pipeline: load the inputs, train the baselines, then run each attack and each detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from sslwm.audit.attacks.registry import ATTACKS
from sslwm.audit.baselines import BaselineTrainer, list_baseline_configs, select_most_accurate
from sslwm.audit.detectors.registry import DETECTORS, run_detectors
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.evaluation import AttackEvaluator, seed_step
from sslwm.audit.inputs import AuditConfig, AuditInputs, apply_input_size, load_inputs
from sslwm.audit.results import AttackResult, Audit, TaskSummary
from sslwm.audit.selection import ALL_DETECTORS
from sslwm.audit.settings import AuditSettings
from sslwm.audit.storage import CHECKPOINT_DIRECTORY, AuditWriter, open_audit, validate_output_directory
from sslwm.audit.threat_model import Attack, Thief
from sslwm.constants import Sample
from sslwm.embedding.embed import embed_unchecked
from sslwm.encoders.protocol import Encoder
from sslwm.errors import MissingExtraError
from sslwm.keys.key import Key
from sslwm.reports.escaping import escape_control_characters
from sslwm.training.checkpoints import CheckpointStore
from sslwm.training.downstream import DownstreamConfig
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime
from sslwm.triggers.pool import Pool

# A prime multiplier, so that consecutive samples get their stamps at unrelated positions.
_PLACEMENT_SEED_STRIDE = 7919


def run_audit(config: AuditConfig, key: Key, *, show_progress: bool = True) -> Audit:
    """Audit the marked copy, or continue the audit in `config.output_directory`."""
    validate_output_directory(config.output_directory, [config.copy_path, *config.references.values()])
    inputs = load_inputs(config, key)
    task, options = inputs.task, inputs.options
    stolen_encoder = apply_input_size(inputs.copy.encoder, options)
    references = {role: apply_input_size(model.encoder, options) for role, model in inputs.references.items()}
    runtime, progress = Runtime(), Progress(show_progress)
    new_audit = _build_audit(config, inputs, key, runtime)
    store = CheckpointStore(config.output_directory / CHECKPOINT_DIRECTORY)
    input_digests = (inputs.copy.digest, new_audit.settings.inputs["task"])
    trainer = BaselineTrainer(stolen_encoder, task, options, runtime, store, input_digests, progress)

    def select_attacks(baseline_configs: Sequence[DownstreamConfig]) -> list[Attack]:
        available = [*map(trainer.build_attack, baseline_configs), *ATTACKS]
        return config.selection.select_attacks(available, task.modality)

    def embed_watermark(thief_key: Key) -> Encoder:
        encoder = embed_unchecked(config.copy_path, inputs.model_options, task.train, thief_key)
        return apply_input_size(encoder, options)

    # Reject unknown names before training. It may add learning rates, so attacks are selected again after it.
    select_attacks(list_baseline_configs(options))
    detector_names = config.selection.select_detectors()
    _log_ledger_hints(inputs, progress)

    with open_audit(config.output_directory, new_audit) as writer:
        baselines = trainer.train_all()
        fine_tuned = [baseline for baseline in baselines if not baseline.config.frozen]
        result = writer.audit.baseline
        # A continued audit keeps its baseline, even if a lost checkpoint was retrained to another accuracy.
        stored = [baseline for baseline in baselines if result and baseline.name == result.name]
        best = select_most_accurate(stored or baselines)
        thief = Thief(
            classifier=trainer.load_classifier(best.config),
            stolen_encoder=stolen_encoder,
            task=task,
            baseline_config=best.config,
            fine_tuning_config=select_most_accurate(fine_tuned).config,
            runtime=runtime,
            embed_watermark=embed_watermark,
            original=references.get("original"),
            second_copy=references.get("second_copy"),
            student=references.get("student"),
        )
        evaluator = AttackEvaluator(thief, key, options, best.test_predictions)
        if result is None:
            result = evaluator.evaluate(trainer.build_attack(best.config))
            writer.record_baseline(result)
        progress.log_message(
            f"Baseline: {result.name}, accuracy {result.accuracy:.1%}, p = {result.p_value:.0e}"
        )
        runner = AuditRunner(evaluator, result, writer, progress)
        runner.run_attacks(select_attacks([baseline.config for baseline in baselines]))
        runner.run_detectors(detector_names)
    return writer.audit


@dataclass(frozen=True)
class AuditRunner:
    """Runs the attacks and detectors for which `writer` has no result yet."""

    evaluator: AttackEvaluator
    baseline: AttackResult
    writer: AuditWriter
    progress: Progress

    def run_attacks(self, attacks: Sequence[Attack]) -> None:
        finished_names = {result.name for result in self.writer.audit.attacks}
        pending = [attack for attack in attacks if attack.name not in finished_names]
        for number, attack in enumerate(pending, start=1):
            try:
                is_baseline = attack.name == self.baseline.name
                result = self.baseline if is_baseline else self.evaluator.evaluate(attack)
            except (Inapplicable, MissingExtraError) as error:
                self.writer.record_skip(attack.name, str(error))
                status = f"skipped. {escape_control_characters(str(error))}"
            else:
                self.writer.record_attack(result)
                status = f"{100 * result.accuracy_drop:.1f} points lost, p = {result.p_value:.0e}"
            self.progress.log_message(f"[{number}/{len(pending)}] {attack.name}: {status}")

    def run_detectors(self, names: Sequence[str]) -> None:
        thief = self.evaluator.thief
        # A skipped detector is retried, unless it does not support the modality.
        finished_names = {
            result.name
            for result in self.writer.audit.detectors
            if result.outcome != "skipped" or not DETECTORS[result.name].supports(thief.task.modality)
        }
        if not (pending_names := [name for name in names if name not in finished_names]):
            return
        try:
            original, stamp = thief.require_encoder("original"), self._build_stamp_function()
        except Inapplicable as error:
            self.writer.record_skip(ALL_DETECTORS, str(error))
            return
        self.progress.log_message("Training the detectors' unmarked control")
        seed_step(self.evaluator.options.seed, ALL_DETECTORS)
        control = thief.train(thief.build_classifier(original))
        for result in run_detectors(thief.target_model, control, stamp, pending_names):
            self.writer.record_detector(result)
            self.progress.log_message(f"{result.name}: {result.outcome}")

    def _build_stamp_function(self) -> Callable[[Sample, int], Sample]:
        """Return a function of a sample and its index that applies the copy's live triggers in turn."""
        if not self.baseline.copies:
            raise Inapplicable(
                f"The baseline's verdict is {self.baseline.outcome}, so no live trigger is known to work."
            )
        key, modality = self.evaluator.key, self.evaluator.thief.task.modality
        pool = Pool(key.derive_pool_seed(modality), modality)
        live_set = key.derive_live_set(modality, self.baseline.copies[0].index)
        return lambda sample, index: pool.stamp(
            sample, live_set[index % len(live_set)], index * _PLACEMENT_SEED_STRIDE
        )


def _build_audit(config: AuditConfig, inputs: AuditInputs, key: Key, runtime: Runtime) -> Audit:
    """Return an audit that has settings and no results."""
    task, ledger_entry = inputs.task, inputs.copy.ledger_entry
    digests: dict[str, str] = {role: model.digest for role, model in inputs.references.items()}
    return Audit(
        model=ledger_entry.model if ledger_entry else config.copy_path.resolve().name,
        task=TaskSummary(
            name=config.task_directory.resolve().name,
            modality=task.modality,
            classes=task.class_count,
            train=len(task.train),
            test=len(task.test),
        ),
        settings=AuditSettings(
            inputs={
                "copy": inputs.copy.digest,
                **digests,
                "key": key.commitment,
                "task": task.compute_digest(),
            },
            choices=inputs.options,
            precision=str(runtime.dtype).removeprefix("torch."),
            release=version("sslwm"),
        ),
    )


def _log_ledger_hints(inputs: AuditInputs, progress: Progress) -> None:
    if (ledger_entry := inputs.copy.ledger_entry) is None:
        progress.log_message(
            "This key's ledger has no copy with these weights. If the key is wrong, stop and change it."
        )
    elif "original" not in inputs.references:
        original_name = escape_control_characters(ledger_entry.model)
        progress.log_message(f"Some attacks need --original. The ledger names it as {original_name}.")
