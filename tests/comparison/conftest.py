import pytest

from tests.comparison.models import save_text_model, write_damaged_copy


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("comparison") / "original")


@pytest.fixture(scope="session")
def damaged_copy(original):
    """Differs from the original only on texts with RARE_WORD."""
    return write_damaged_copy(original, original.with_name("damaged"))


@pytest.fixture(scope="session")
def noisy_copy(original):
    """Differs a little on every text, and most on those with RARE_WORD."""
    return write_damaged_copy(original, original.with_name("noisy"), noise_std=0.02)
