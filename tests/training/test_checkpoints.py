import pytest
import torch

from sslwm.embedding.shared_state import TensorRecord
from sslwm.training.checkpoints import CheckpointStore, make_checkpoint_name


class Record(TensorRecord, frozen=True):
    values: torch.Tensor


@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.5, 0.99])
def test_a_result_is_computed_again_only_if_its_file_is_corrupt(kept_fraction, tmp_path):
    store, calls = CheckpointStore(tmp_path / "work"), []

    def compute():
        calls.append(1)
        return Record(values=torch.arange(3))

    for _ in range(2):
        assert store.get_or_compute("result", Record, compute).values.tolist() == [0, 1, 2]
    assert len(calls) == 1
    content = store.get_path("result").read_bytes()
    store.get_path("result").write_bytes(content[: int(kept_fraction * len(content))])
    assert store.get_or_compute("result", Record, compute).values.tolist() == [0, 1, 2]
    assert len(calls) == 2


def test_entries_are_private_and_only_a_writable_store_changes_them(tmp_path):
    store, reader = (CheckpointStore(tmp_path / "work", writable) for writable in (True, False))
    store.save("entry", [1])
    reader.save("entry", [2])
    reader.delete("entry")
    assert reader.load("entry") == [1]
    assert [path.stat().st_mode & 0o077 for path in (store.directory, store.get_path("entry"))] == [0, 0]
    store.delete("entry")
    assert "entry" not in store and store.load("entry") is None


def test_a_name_depends_on_its_inputs():
    assert make_checkpoint_name("run", (1, "a")) == make_checkpoint_name("run", (1, "a"))
    assert make_checkpoint_name("run", (1, "a")) != make_checkpoint_name("run", (1, "b"))
