"""Anything that maps inputs to labels or to vectors."""
