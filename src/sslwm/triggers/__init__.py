"""Derivation of image and text triggers, and stamping: applying a trigger to a sample."""
