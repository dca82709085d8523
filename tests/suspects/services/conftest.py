import pytest

from sslwm.suspects.services import rate_limiter


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(rate_limiter, "INITIAL_BACKOFF_SECONDS", 0.005)
    monkeypatch.setattr(rate_limiter, "MAX_BACKOFF_SECONDS", 0.02)
