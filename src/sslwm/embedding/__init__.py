"""Embedding the watermark in a trained encoder."""
