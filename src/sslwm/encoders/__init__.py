"""One adapter for each model family, and reading and writing model directories."""
