from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm import SslwmError
from sslwm.cases.reader import MAX_JSON_STRUCTURE_BYTES, check_json_size
from sslwm.cases.transcript import Entry, Transcript, serialize_answer
from sslwm.lineup.queries import Query, ScoredLabel
from sslwm.suspects.item_lists import build_item_list

DIGEST = "0" * 64
VECTORS = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1).map(np.array)
SCORED_ITEMS = st.lists(
    st.tuples(st.text(), st.floats(), st.text() | st.tuples(st.integers(), st.integers()))
)
ITEM_LISTS = SCORED_ITEMS.map(
    lambda rows: build_item_list(*([row[index] for row in rows] for index in range(3)))
)
SCORED_LABELS = st.builds(ScoredLabel.from_items, st.text(), ITEM_LISTS)


class Disk(BytesIO):
    full = False

    def write(self, content):
        super().write(content[: 10 if self.full else None])
        if self.full:
            raise OSError(28, "No space left on device")


@pytest.fixture(autouse=True, scope="module")
def disable_sync():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transcript, "sync", lambda self: None)
        yield


def append_answer(transcript, answer, body=None):
    transcript.append_record(0, (Entry.from_query(0, Query(0), DIGEST, answer),), body, None)


def read_records(disk):
    return list(Transcript(Disk(disk.getvalue()), DIGEST).read_records())


@settings(derandomize=True, deadline=None)
@given(st.none() | st.text() | VECTORS | ITEM_LISTS | SCORED_LABELS, st.none() | st.text())
def test_answers_and_bodies_round_trip(answer, body):
    disk = Disk()
    append_answer(Transcript(disk, DIGEST), answer, body)
    [record] = read_records(disk)
    assert (serialize_answer(record.queries[0].answer), record.body) == (serialize_answer(answer), body)


def test_a_long_reply_is_read_but_too_many_values_are_not_parsed():
    body, disk = '[{},"\\"]' * (MAX_JSON_STRUCTURE_BYTES // 4), Disk()
    append_answer(Transcript(disk, DIGEST), "label", body=body)
    assert read_records(disk)[0].body == body
    with pytest.raises(ValueError, match="too many values"):
        check_json_size(b"[" + b"{}," * MAX_JSON_STRUCTURE_BYTES)


def test_nothing_is_written_after_a_partial_line():
    disk = Disk()
    transcript = Transcript(disk, DIGEST)
    append_answer(transcript, "kept")
    disk.full = True
    with pytest.raises(OSError, match="No space"):
        append_answer(transcript, "partial")
    disk.full = False
    with pytest.raises(SslwmError, match="could not be written"):
        append_answer(transcript, "late")
    assert [record.queries[0].label for record in read_records(disk)] == ["kept"]


@pytest.mark.parametrize(("lineup_version", "expected"), [(2, True), (3, False)])
def test_only_lineup_version_2_may_omit_the_scores_of_a_label(lineup_version, expected):
    parsed = ScoredLabel.from_items("cat", build_item_list(["cat"], [0.9]))
    assert Entry.from_query(0, Query(0), DIGEST, "cat").holds_answer(parsed, lineup_version) is expected


def test_a_reply_with_too_many_items_to_read_back_is_not_recorded():
    items, disk = build_item_list(["name"] * 256, [1 / 3] * 256), Disk()
    entries = tuple(Entry.from_query(position, Query(0), DIGEST, items) for position in range(512))
    with pytest.raises(SslwmError, match="--batch-size"):
        Transcript(disk, DIGEST).append_record(0, entries, None, None)
    assert read_records(disk) == []
