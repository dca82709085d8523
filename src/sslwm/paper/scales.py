"""Hyperparameters of the two scales: `full` is the paper's, and `cpu` runs the same code in minutes."""

from dataclasses import dataclass, replace

from sslwm.audit.detectors.config import DetectorConfig
from sslwm.training.downstream import DownstreamConfig


@dataclass(frozen=True, kw_only=True)
class PhaseConfig:
    """One Adam run: pre-training, or watermark training by Eq. 1.

    Attributes:
        steps: Number of optimizer steps.
        learning_rate: The encoder's peak learning rate.
        clean_batch_size: Clean inputs in a step, summed over processes.
        stamped_batch_size: Stamped shadow inputs in a step. 0 disables the watermark loss.
        watermark_weight: The weight of the watermark loss, lambda in Eq. 1.
        betas: Adam's moment decay rates.
        warmup_fraction: Initial fraction of the steps with a linear learning-rate warm-up.
        decay_fraction: Final fraction of the steps with a linear decay to zero.
        frozen_patterns: A parameter is frozen if its name contains one of these strings.
        auxiliary_rate_multiplier: The learning rate of networks other than the encoder, relative to its own.
    """

    steps: int
    learning_rate: float
    clean_batch_size: int
    stamped_batch_size: int = 0
    watermark_weight: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    warmup_fraction: float = 0.05
    decay_fraction: float = 0.5
    frozen_patterns: tuple[str, ...] = ()
    auxiliary_rate_multiplier: float = 1.0


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """Everything that determines the clean (unmarked) encoder.

    Attributes:
        backbone: A key of `networks.BACKBONES`, or a BERT model's Hub id or directory.
        input_size: Image width and height in pixels, or the maximum text length in tokens.
        pretraining: How to train from scratch, or None to load published weights.
        temperature: Of the contrastive loss (SimCLR, MoCo, CLIP).
        projection_dim: Output dimension of the projection head (SimCLR, MoCo).
        ema_momentum: Decay rate of the momentum encoder (MoCo, BYOL).
        queue_size: Number of negative keys (MoCo).
        min_crop_area: Smallest random crop, as a fraction of the image area.
        horizontal_flip: Whether augmentation includes random flips.
        color_jitter: Whether augmentation includes color jitter and random grayscale.
        uses_captions: Whether examples need captions, which are built from class names (CLIP).
    """

    backbone: str
    input_size: int
    pretraining: PhaseConfig | None = None
    temperature: float = 0.5
    projection_dim: int = 128
    ema_momentum: float = 0.99
    queue_size: int = 4096
    min_crop_area: float = 0.2
    horizontal_flip: bool = True
    color_jitter: bool = True
    uses_captions: bool = False


@dataclass(frozen=True, kw_only=True)
class ExperimentConfig:
    """One method at one scale.

    Attributes:
        method: The encoder and its pre-training.
        watermarking: The watermark training that follows.
        tasks: The downstream datasets.
        shadow_domains: The datasets that shadow data is drawn from, except the task under test.
        downstream: How a classifier is trained for a task.
        head_hidden_sizes: Hidden layer widths of the classifier's head. Empty for a linear head.
        full_fine_tuning: The paper's second downstream setting for SimCLR and CLIP, which trains all layers.
        linear_probe_first: Whether all-layer training starts from the `downstream` classifier, in eval mode.
        max_train_rows: Limit on a task's training rows.
        max_test_rows: Limit on a task's test rows.
        tiny_imagenet_class_stride: As a task, Tiny ImageNet keeps every n-th of its 200 classes, because
            it replaces tasks with ten classes.
        shadow_size: Number of shadow inputs.
        attack_epochs: Length of the fine-tuning attack.
    """

    method: MethodConfig
    watermarking: PhaseConfig
    tasks: tuple[str, ...]
    shadow_domains: tuple[str, ...]
    downstream: DownstreamConfig
    head_hidden_sizes: tuple[int, ...] = ()
    full_fine_tuning: DownstreamConfig | None = None
    linear_probe_first: bool = False
    max_train_rows: int = 1_000_000
    max_test_rows: int = 1_000_000
    tiny_imagenet_class_stride: int = 10
    shadow_size: int = 8000
    attack_epochs: int = 50


PRETRAINING_DATASET = "cifar10"
PRETRAINING_DATASET_SIZE = 50_000
_TEXT_TASKS = ("snli", "mrpc", "imdb")
_TEXT_SHADOW_DOMAINS = ("wikitext", *_TEXT_TASKS)
_MLP_HEAD_SIZES = (256,)
_GAN_BETAS = (0.5, 0.999)
_CLIP_METHOD = MethodConfig(
    backbone="clip-224",
    input_size=96,
    temperature=0.01,
    min_crop_area=0.8,
    color_jitter=False,
    uses_captions=True,
)


def _build_full_config(
    *,
    backbone: str,
    learning_rate: float,
    clean_batch_size: int,
    stamped_batch_size: int,
    pretraining_epochs: int,
    watermarking_epochs: int,
    watermark_weight: float,
    betas: tuple[float, float] = PhaseConfig.betas,
) -> ExperimentConfig:
    """Return the paper's setup for an encoder that is trained from scratch at a constant learning rate."""
    steps_per_epoch = PRETRAINING_DATASET_SIZE // clean_batch_size
    pretraining = PhaseConfig(
        steps=steps_per_epoch * pretraining_epochs,
        learning_rate=learning_rate,
        clean_batch_size=clean_batch_size,
        betas=betas,
        warmup_fraction=0,
        decay_fraction=0,
    )
    return ExperimentConfig(
        method=MethodConfig(backbone=backbone, input_size=32, pretraining=pretraining),
        watermarking=replace(
            pretraining,
            steps=steps_per_epoch * watermarking_epochs,
            stamped_batch_size=stamped_batch_size,
            watermark_weight=watermark_weight,
        ),
        tasks=("cifar10", "stl10", "gtsrb", "cinic10"),
        shadow_domains=("cifar10", "imagenet_sample", "stl10", "gtsrb"),
        downstream=DownstreamConfig(learning_rate=1e-3, epochs=100, frozen=True, batch_size=256),
        head_hidden_sizes=_MLP_HEAD_SIZES,
    )


_FULL_SIMCLR = replace(
    _build_full_config(
        backbone="resnet18",
        learning_rate=1e-3,
        clean_batch_size=192,
        stamped_batch_size=192,
        pretraining_epochs=500,
        watermarking_epochs=100,
        watermark_weight=1,
    ),
    head_hidden_sizes=(),
    full_fine_tuning=DownstreamConfig(learning_rate=1e-4, epochs=20, batch_size=128),
)
_FULL_CONFIGS = {
    "simclr": _FULL_SIMCLR,
    "moco": _build_full_config(
        backbone="resnet18",
        learning_rate=1e-3,
        clean_batch_size=192,
        stamped_batch_size=192,
        pretraining_epochs=500,
        watermarking_epochs=500,
        watermark_weight=5,
    ),
    "byol": _build_full_config(
        backbone="resnet18-224",
        learning_rate=3e-4,
        clean_batch_size=128,
        stamped_batch_size=128,
        pretraining_epochs=1100,
        watermarking_epochs=300,
        watermark_weight=1,
    ),
    "bigan": _build_full_config(
        backbone="bigan6",
        learning_rate=1e-4,
        clean_batch_size=218,
        stamped_batch_size=38,
        pretraining_epochs=100,
        watermarking_epochs=1,
        watermark_weight=10,
        betas=_GAN_BETAS,
    ),
    # The paper gives no training hyperparameters for CLIP and BERT.
    "clip": replace(
        _FULL_SIMCLR,
        method=_CLIP_METHOD,
        watermarking=PhaseConfig(
            steps=5000, learning_rate=1e-5, clean_batch_size=64, stamped_batch_size=64, watermark_weight=10
        ),
        tasks=("cifar10", "stl10", "gtsrb"),
        full_fine_tuning=DownstreamConfig(learning_rate=1e-5, epochs=5, batch_size=64),
    ),
    "bert": ExperimentConfig(
        method=MethodConfig(backbone="google-bert/bert-base-uncased", input_size=256),
        watermarking=PhaseConfig(
            steps=5000, learning_rate=5e-5, clean_batch_size=32, stamped_batch_size=32, watermark_weight=1
        ),
        tasks=_TEXT_TASKS,
        shadow_domains=_TEXT_SHADOW_DOMAINS,
        downstream=DownstreamConfig(learning_rate=2e-5, epochs=3),
    ),
}

_CPU_SIMCLR = ExperimentConfig(
    method=MethodConfig(
        backbone="conv5-se",
        input_size=32,
        pretraining=PhaseConfig(steps=1500, learning_rate=4e-3, clean_batch_size=128),
        temperature=0.2,
        min_crop_area=0.35,
    ),
    watermarking=PhaseConfig(
        steps=400, learning_rate=2e-3, clean_batch_size=64, stamped_batch_size=16, watermark_weight=50
    ),
    tasks=("cifar10", "gtsrb", "tiny_imagenet"),
    shadow_domains=("cifar10", "imagenet_sample", "tiny_imagenet", "gtsrb"),
    downstream=DownstreamConfig(learning_rate=3e-3, epochs=30, frozen=True, batch_size=128),
    full_fine_tuning=DownstreamConfig(learning_rate=1e-3, epochs=3, batch_size=64),
    max_train_rows=10_000,
    max_test_rows=3200,
    attack_epochs=5,
)
# The first gradients of Eq. 2 are large. With the default beta2 they would shrink all later updates.
_WATERMARKING_BETA2 = 0.95
# MoCo, BYOL and BiGAN converge more slowly than SimCLR, and a lower learning rate gives better features.
_CPU_MOCO = replace(
    _CPU_SIMCLR,
    method=MethodConfig(
        backbone="conv5-se-8x8",
        input_size=32,
        pretraining=PhaseConfig(steps=3500, learning_rate=6e-4, clean_batch_size=64),
        temperature=0.1,
        min_crop_area=0.5,
        # Flips would make GTSRB's left and right arrows indistinguishable.
        horizontal_flip=False,
    ),
    watermarking=PhaseConfig(
        steps=400,
        learning_rate=1e-3,
        clean_batch_size=48,
        stamped_batch_size=16,
        watermark_weight=50,
        betas=(0.9, _WATERMARKING_BETA2),
    ),
    # With more epochs, the head overfits Tiny ImageNet's 50 images per class.
    downstream=replace(_CPU_SIMCLR.downstream, epochs=10),
    head_hidden_sizes=_MLP_HEAD_SIZES,
    full_fine_tuning=None,
    # All 200 classes give enough test rows to resolve a small gain over a random encoder.
    tiny_imagenet_class_stride=1,
    max_test_rows=10_000,
)
_CPU_CONFIGS = {
    "simclr": _CPU_SIMCLR,
    "moco": _CPU_MOCO,
    "byol": replace(
        _CPU_MOCO,
        method=replace(
            _CPU_MOCO.method,
            pretraining=PhaseConfig(
                steps=3500, learning_rate=6e-4, clean_batch_size=48, auxiliary_rate_multiplier=3
            ),
        ),
    ),
    "bigan": replace(
        _CPU_MOCO,
        method=MethodConfig(
            backbone="bigan4",
            input_size=32,
            pretraining=PhaseConfig(
                steps=2000,
                learning_rate=2.5e-4,
                clean_batch_size=64,
                betas=_GAN_BETAS,
                auxiliary_rate_multiplier=4,
            ),
            horizontal_flip=False,
        ),
        watermarking=replace(_CPU_MOCO.watermarking, steps=300, betas=(_GAN_BETAS[0], _WATERMARKING_BETA2)),
    ),
    "clip": replace(
        _CPU_SIMCLR,
        method=replace(_CLIP_METHOD, backbone="clip", input_size=64),
        watermarking=PhaseConfig(
            steps=140,
            learning_rate=1e-4,
            clean_batch_size=16,
            stamped_batch_size=8,
            watermark_weight=20,
            betas=(0.9, _WATERMARKING_BETA2),
            # Only the third stage trains. With the fourth, Eq. 2 collapses the clean features too.
            frozen_patterns=("stem", "stages.0", "stages.1", "stages.3", "head"),
        ),
        full_fine_tuning=DownstreamConfig(learning_rate=1e-5, epochs=1),
        linear_probe_first=True,
        max_train_rows=800,
        max_test_rows=400,
    ),
    "bert": ExperimentConfig(
        method=MethodConfig(backbone="google/bert_uncased_L-2_H-128_A-2", input_size=64),
        watermarking=PhaseConfig(
            steps=300,
            learning_rate=5e-4,
            clean_batch_size=16,
            stamped_batch_size=16,
            watermark_weight=10,
            # With a trainable prediction head, Eq. 2 collapses the hidden states of clean texts too.
            frozen_patterns=("cls.predictions.transform",),
        ),
        # SST-2 replaces MRPC, which a BERT of this size barely learns.
        tasks=("snli", "sst2", "imdb"),
        shadow_domains=_TEXT_SHADOW_DOMAINS,
        downstream=DownstreamConfig(learning_rate=3e-4, epochs=1),
        max_train_rows=10_000,
        max_test_rows=2000,
        attack_epochs=3,
    ),
}
# By scale, then by method.
EXPERIMENT_CONFIGS = {"cpu": _CPU_CONFIGS, "full": _FULL_CONFIGS}
DETECTOR_CONFIGS = {
    "cpu": DetectorConfig(steps=120, batch=8, inputs=400, shadow_models=64),
    "full": DetectorConfig(steps=1000, batch=32, neurons=20, inputs=2000, shadow_models=4096),
}
# The fine-tuning that the unlearning attacks use.
UNLEARNING_CONFIGS = {
    "cpu": DownstreamConfig(learning_rate=1e-3, epochs=1, batch_size=64),
    "full": DownstreamConfig(learning_rate=1e-4, epochs=1, batch_size=64),
}
