import pytest

from sslwm.samples.source import get_modality
from sslwm.samples.synthetic import SyntheticSamples
from sslwm.suspects.inputs import hash_input


@pytest.mark.parametrize(("modality", "count"), [("text", 2000), ("image", 10)])
def test_samples_are_distinct_and_depend_only_on_the_seed(modality, count):
    first, repeated, other = (SyntheticSamples(modality).draw(count, seed) for seed in (b"a", b"a", b"b"))
    assert first == repeated != other
    assert len(set(map(hash_input, first))) == count
    assert set(map(get_modality, first)) == {modality}
