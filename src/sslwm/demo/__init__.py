"""An end-to-end run on a small pretrained encoder, with generated data."""
