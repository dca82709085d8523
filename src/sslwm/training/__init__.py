"""Shared training code: runtime, the optimization loop, checkpoints, hooks and downstream training."""
