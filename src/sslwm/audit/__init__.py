"""Attack the owner's own marked copy, and measure the accuracy lost and the evidence that remains."""
