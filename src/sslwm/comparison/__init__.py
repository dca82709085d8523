"""Compare a copy with its original on a corpus, without the key."""
