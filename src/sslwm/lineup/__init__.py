"""The blind ranking of a pool, its diagnostics and the p-value of a live set. No I/O and no key access."""
