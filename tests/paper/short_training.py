"""Experiment configs that train for only a few steps."""

from dataclasses import replace

from sslwm.paper.scales import EXPERIMENT_CONFIGS
from sslwm.training.downstream import DownstreamConfig


def make_short_config(method, scale="cpu", steps=2, batch_size=4):
    config = EXPERIMENT_CONFIGS[scale][method]
    pretraining = config.method.pretraining
    return replace(
        config,
        method=replace(
            config.method,
            pretraining=pretraining and replace(pretraining, steps=steps, clean_batch_size=batch_size),
        ),
        watermarking=replace(
            config.watermarking, steps=steps, clean_batch_size=batch_size, stamped_batch_size=batch_size
        ),
        tasks=config.tasks[:2],
        downstream=replace(config.downstream, epochs=min(config.downstream.epochs, 10), batch_size=16),
        full_fine_tuning=config.full_fine_tuning and DownstreamConfig(learning_rate=1e-4, epochs=1),
        shadow_size=90,
        attack_epochs=1,
    )
