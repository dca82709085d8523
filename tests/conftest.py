import os

import pytest

import sslwm

# Workers share the cores. torch reads this when it is first imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """The slowest file goes first, so that the other worker takes the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_real_encoders.py")


@pytest.fixture
def saved_key(tmp_path):
    """The same secret every time, so that a failure can be repeated."""
    key = sslwm.Key("Acme", bytes(range(32)))
    key.save(tmp_path / "keys" / "acme.key")
    return key
