"""SSL-WM as published (Lv et al., NDSS 2024): six self-supervised objectives, the MAD test, experiments."""
