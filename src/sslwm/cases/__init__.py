"""Verification: running the line-up on a suspect, storing the evidence as a case, and rechecking it."""
