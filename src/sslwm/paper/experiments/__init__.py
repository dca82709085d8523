"""One module for each table or figure of the paper. Each has a `run_experiment` that returns a Report."""
