"""Testing many local or Hub models with one key, under one bound on a false detection."""
