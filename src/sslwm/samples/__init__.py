"""Read image and text datasets, and draw seeded random samples from them."""
