"""Self-supervised objectives, one module for each method: its networks and its utility loss."""
