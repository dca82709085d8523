"""Watermark removal attacks, one module for each family. `registry` lists them all."""
