"""Checks that a suspect's answers were understood, and that an intact mark would have shown in them.

A failed check turns "not detected" into "inconclusive". No check affects the ranking or a detection.
Cases of format version 2 are rechecked with these rules, so a change to them needs a new format version.
"""
