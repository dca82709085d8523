"""Hyperparameters of the baselines and forgeries at each scale."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """One training run at a constant learning rate."""

    steps: int
    learning_rate: float
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class SslGuardConfig(RunConfig):
    """`learning_rate` is the marked encoder's.

    Attributes:
        shadow_learning_rate: Of the shadow encoder, which simulates model extraction.
        key_learning_rate: Of the trigger and the decoder, which use Adam.
        sgd_momentum: Of both encoders' optimizers.
        decoder_hidden_sizes: Hidden layer widths of the decoder MLP.
        secret_dim: Dimension of the secret vector.
        match_threshold: A decoded vector matches the secret above this cosine similarity.
    """

    shadow_learning_rate: float = 1e-2
    key_learning_rate: float = 1e-3
    sgd_momentum: float = 0.9
    decoder_hidden_sizes: tuple[int, ...] = (512, 256)
    secret_dim: int = 256
    match_threshold: float = 0.5


@dataclass(frozen=True, kw_only=True)
class UntargetedConfig(RunConfig):
    """`utility_weight` weights the similarity of clean features to the original encoder's."""

    utility_weight: float = 5.0


@dataclass(frozen=True, kw_only=True)
class BaselineConfig:
    """The runs of one scale.

    Attributes:
        sslguard: SSLGuard's training.
        untargeted: The training of the untargeted watermark.
        forged_patch: The optimization of a forged patch, untargeted or targeted.
        crafted_samples: The optimization of samples. Its batch size counts live triggers.
        key_count: Number of random keys that the forger tries with ordinary samples.
        attack_key_count: Number of keys, the first of those, for each of the other forgeries.
        targeted_patch_fraction: Width of the positive control's patch, as a fraction of the image width.
            A patch of the owner's size is too small to force a label on some classifiers.
    """

    sslguard: SslGuardConfig
    untargeted: UntargetedConfig
    forged_patch: RunConfig
    crafted_samples: RunConfig
    key_count: int
    attack_key_count: int
    targeted_patch_fraction: float = 0.5


BASELINE_CONFIGS = {
    "cpu": BaselineConfig(
        sslguard=SslGuardConfig(steps=200, learning_rate=1e-2, batch_size=32),
        untargeted=UntargetedConfig(steps=300, learning_rate=3e-4, batch_size=32),
        forged_patch=RunConfig(steps=400, learning_rate=5e-2, batch_size=32),
        crafted_samples=RunConfig(steps=300, learning_rate=2e-2, batch_size=4),
        key_count=10,
        attack_key_count=2,
    ),
    # Only SSLGuard's learning rates are published. The other values are ours.
    "full": BaselineConfig(
        sslguard=SslGuardConfig(steps=50_000, learning_rate=1e-5, batch_size=128),
        untargeted=UntargetedConfig(steps=5000, learning_rate=1e-4, batch_size=128),
        forged_patch=RunConfig(steps=2000, learning_rate=1e-2, batch_size=128),
        crafted_samples=RunConfig(steps=5000, learning_rate=1e-2, batch_size=16),
        key_count=1000,
        attack_key_count=10,
    ),
}
