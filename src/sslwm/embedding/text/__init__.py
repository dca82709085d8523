"""The text watermark: the first two blocks respond to pairs of code vectors in the token embeddings."""
