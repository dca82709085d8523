import itertools
import json
import os

import pytest

import sslwm
from sslwm import SslwmError
from sslwm.cases.recheck import validate_case
from tests.cases.server import serve_bytes
from tests.cases.simulated import (
    BUDGET,
    KEY,
    OTHER_KEY,
    TEXTS,
    RecordingSuspect,
    make_images,
    predict_constant,
    predict_innocent,
    predict_marked_image,
    predict_marked_text,
    predict_marked_vectors,
    save_key,
)


def read_records(case):
    return [json.loads(line) for line in (case / "transcript.jsonl").read_bytes().splitlines()]


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    ("suspect", "samples", "outcome"),
    [
        (predict_marked_text, TEXTS, "detected"),
        (predict_marked_text, [(text, "a second text") for text in TEXTS], "detected"),
        (predict_marked_vectors, TEXTS, "detected"),
        (predict_marked_image, make_images(), "detected"),
        (predict_innocent, TEXTS, "not detected"),
        (predict_constant, make_images(), "inconclusive"),
    ],
)
def test_a_case_and_its_recheck_give_the_verdict_of_a_run_without_one(tmp_path, suspect, samples, outcome):
    verdict = sslwm.verify(suspect, KEY, samples, BUDGET, seed=1)
    assert verdict.outcome == outcome
    assert sslwm.verify(suspect, KEY, samples, BUDGET, tmp_path, seed=1) == verdict
    assert sslwm.recheck(tmp_path, KEY) == verdict


def test_another_key_is_not_detected():
    assert sslwm.verify(predict_marked_text, OTHER_KEY, TEXTS, seed=1).outcome != "detected"


def test_without_out_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key = save_key(tmp_path)
    key.ledger.reserve_index("Globex", "model", "text")
    before = read_files(tmp_path)
    assert sslwm.verify(predict_marked_text, key, TEXTS, BUDGET).licensee == "Globex"
    assert read_files(tmp_path) == before


def test_each_run_has_a_fresh_seed():
    first, second = RecordingSuspect(), RecordingSuspect()
    for suspect in (first, second):
        sslwm.verify(suspect, KEY, TEXTS, 20)
    assert first.asked != second.asked


def test_a_case_holds_no_secret(tmp_path):
    sslwm.verify(predict_marked_text, KEY, TEXTS, BUDGET, tmp_path)
    everything = b"".join(read_files(tmp_path).values())
    for secret in (KEY.secret, KEY.derive_pool_seed("text")):
        assert secret not in everything
        assert secret.hex().encode() not in everything


def test_replies_are_synced_before_the_next_round_is_chosen(tmp_path, monkeypatch):
    transcript, synced, unsynced_at_round_start = tmp_path / "transcript.jsonl", [0], []
    sync = os.fsync

    def record_sync(descriptor):
        sync(descriptor)
        if transcript.exists() and os.path.samestat(os.fstat(descriptor), transcript.stat()):
            synced.append(transcript.stat().st_size)

    def suspect(texts):
        unsynced_at_round_start.append(transcript.stat().st_size - synced[-1])
        return predict_marked_text(texts)

    monkeypatch.setattr(os, "fsync", record_sync)
    sslwm.verify(suspect, KEY, TEXTS, BUDGET, tmp_path, batch_size=2048)
    assert len(unsynced_at_round_start) > 2
    assert not any(unsynced_at_round_start)


@pytest.mark.parametrize("truncated", [False, True])
def test_an_interrupted_case_continues_without_repeating_answered_queries(tmp_path, truncated):
    uninterrupted, suspect = RecordingSuspect(), RecordingSuspect(stop_after=200)
    expected = sslwm.verify(uninterrupted, KEY, TEXTS, BUDGET, seed=1, cover=0.1)
    with pytest.raises(KeyboardInterrupt):
        sslwm.verify(suspect, KEY, TEXTS, BUDGET, tmp_path, seed=1, cover=0.1)
    with pytest.raises(SslwmError, match="unfinished"):
        sslwm.recheck(tmp_path, KEY)
    if truncated:
        del suspect.asked[-len(read_records(tmp_path)[-1]["queries"]) :]
        transcript = tmp_path / "transcript.jsonl"
        transcript.write_bytes(transcript.read_bytes()[:-40])
    suspect.stop_after = None
    assert (
        sslwm.verify(suspect, KEY, TEXTS, BUDGET, tmp_path, seed=1, cover=0.1, same_suspect=True) == expected
    )
    assert suspect.asked == uninterrupted.asked
    assert sslwm.recheck(tmp_path, KEY) == expected


def test_a_finished_case_asks_nothing_and_stays_as_it_is(tmp_path):
    verdict = sslwm.verify(RecordingSuspect(), KEY, TEXTS, BUDGET, tmp_path)
    before, suspect = read_files(tmp_path), RecordingSuspect()
    assert sslwm.verify(suspect, KEY, TEXTS, BUDGET, tmp_path, same_suspect=True) == verdict
    assert (suspect.asked, read_files(tmp_path)) == ([], before)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"suspect": predict_innocent}, "suspect's name was .*marked_text.* and is now .*innocent"),
        ({"answer": "label"}, "suspect's answer"),
        ({"key": OTHER_KEY}, "the key is another one"),
        ({"samples": [text.upper() for text in TEXTS]}, "the samples are not the same"),
        ({"budget": 90}, "differently: budget was 40 and is now 90\\."),
        ({"cover": 0.5}, "cover was 0.0 and is now 0.5"),
        ({"fresh": True}, "differently: fresh was false and is now true"),
        ({"reserve": True}, 'pool was "main" and is now "reserve"'),
        ({"seed": 3}, "seed was"),
        ({"picked_by": "Counsel"}, "picked_by was not set"),
    ],
)
def test_changed_settings_are_refused_by_name(tmp_path, change, named):
    arguments = {"suspect": predict_marked_text, "key": KEY, "samples": TEXTS, "budget": 40, "out": tmp_path}
    sslwm.verify(**arguments)
    before = read_files(tmp_path)
    with pytest.raises(SslwmError, match=named):
        sslwm.verify(**arguments | change)
    assert read_files(tmp_path) == before


def test_a_case_that_recorded_nothing_may_start_again_with_other_settings(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sslwm.verify(RecordingSuspect(stop_after=0), KEY, make_images(), 2100, tmp_path, seed=1)
    verdict = sslwm.verify(predict_marked_text, KEY, TEXTS, 20, tmp_path)
    result = validate_case(tmp_path, KEY, None)
    assert (result.verdict, result.stray_files) == (verdict, [])
    # A chosen seed must not pass for a random one.
    assert bytes.fromhex(result.settings.choices.seed) != b"1"


@pytest.mark.parametrize("name", ["notes.txt", "case.json", ".hidden"])
def test_a_directory_that_is_not_a_case_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(SslwmError, match="case"):
            sslwm.verify(predict_marked_text, KEY, TEXTS, BUDGET, out)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"budget": 0}, "budget"), ({"cover": 1}, "Cover"), ({"samples": TEXTS[:3]}, "at least 8")],
)
def test_bad_input_leaves_no_directory(tmp_path, bad, message):
    with pytest.raises(SslwmError, match=message):
        sslwm.verify(predict_marked_text, KEY, **{"samples": TEXTS} | bad, out=tmp_path / "case")
    assert not (tmp_path / "case").exists()


def test_cover_is_clean_spread_through_each_round_and_inside_the_budget(tmp_path):
    suspect = RecordingSuspect()
    verdict = sslwm.verify(suspect, KEY, TEXTS, 1200, tmp_path, cover=0.5, seed=1)
    assert verdict.outcome == "detected"
    assert len(suspect.asked) == verdict.queries <= 1200
    sent = [entry for record in read_records(tmp_path) if record["round"] == 1 for entry in record["queries"]]
    is_clean = ["trigger" not in entry for entry in sent]
    assert 2 * sum(is_clean) == len(sent)
    assert 25 < sum(is_clean[:100]) < 75


def test_fresh_samples_are_sent_once_each_and_can_be_rechecked(tmp_path):
    suspect, texts = (
        RecordingSuspect(),
        [f"Order {number} arrived late but works" for number in range(BUDGET)],
    )
    verdict = sslwm.verify(suspect, KEY, texts, BUDGET, tmp_path, fresh=True, seed=1)
    assert verdict.outcome == "detected"
    assert len({"".join(filter(str.isdigit, text)) for text in suspect.asked}) == verdict.queries
    assert sslwm.recheck(tmp_path, KEY) == verdict


def test_earlier_attempts_are_counted_once_for_each_case(tmp_path):
    key = save_key(tmp_path)
    for name, suspect in [
        ("a", predict_innocent),
        ("a", predict_innocent),
        ("b", predict_constant),
        ("c", predict_innocent),
    ]:
        sslwm.verify(suspect, key, TEXTS, 20, tmp_path / name)
    attempts = json.loads((tmp_path / "c/case.json").read_text())["attempts"]
    assert attempts == {"on_this_suspect": 1, "on_any_suspect": 2}
    assert "This is attempt 2 with this key" in (tmp_path / "c/report.html").read_text()


@pytest.mark.parametrize("status", [None, 400, 500])
def test_a_run_without_any_answer_seals_nothing_and_is_no_attempt(tmp_path, status):
    key, case = save_key(tmp_path), tmp_path / "case"
    with serve_bytes(lambda _: b"{}", status) as url, pytest.raises(SslwmError):
        suspect = url if status else lambda texts: [None] * len(texts)
        sslwm.verify(suspect, key, TEXTS, BUDGET, case, retries=0, rate=1e6)
    assert (read_records(case), (case / "verdict.json").exists()) == ([], False)
    for directory in (case, tmp_path / "second"):
        sslwm.verify(predict_innocent, key, TEXTS, 20, directory)
    attempts = [
        json.loads((tmp_path / name / "case.json").read_text())["attempts"] for name in ("case", "second")
    ]
    assert [counts["on_any_suspect"] for counts in attempts] == [0, 1]


def test_failures_before_the_first_answer_are_recorded_with_it(tmp_path):
    call_numbers = itertools.count()

    def predict(texts):
        return predict_marked_text(texts) if next(call_numbers) else [None] * len(texts)

    verdict = sslwm.verify(predict, KEY, TEXTS, BUDGET, tmp_path, batch_size=4, seed=1)
    assert (verdict.outcome, verdict.failures) == ("detected", 4)
    assert sslwm.recheck(tmp_path, KEY) == verdict


def test_a_record_of_attempts_that_cannot_be_written_is_no_failure(tmp_path):
    key = save_key(tmp_path)
    # Unlike a read-only directory, this stops root too.
    (tmp_path / "acme.key.attempts.txt").mkdir()
    sslwm.verify(predict_innocent, key, TEXTS, 20, tmp_path / "case")
    assert "<b>Unknown.</b>" in (tmp_path / "case/report.html").read_text()
