"""Marking an encoder inside its owner's own pre-training loop."""
