import csv
import itertools

import pytest
from PIL import Image

import sslwm
from sslwm import SslwmError
from sslwm.suspects.manual import ManualSuspect, PendingAnswersError, read_answers
from tests.cases.simulated import BUDGET, KEY, TEXTS, make_images, predict_marked_image, predict_marked_text

FORMULAS = [f'=HYPERLINK("x";{text})\n@next line' for text in TEXTS]
NAMES = ["b12-00001", "b12-00002"]


def read_query(stem):
    if stem.with_suffix(".png").exists():
        with Image.open(stem.with_suffix(".png")) as image:
            return image.copy()
    return stem.with_suffix(".txt").read_bytes().decode()


@pytest.mark.parametrize(
    ("service", "samples", "reserve"),
    [(predict_marked_text, FORMULAS, True), (predict_marked_image, make_images(), False)],
)
def test_a_service_without_an_api_gets_the_same_queries_and_verdict(tmp_path, service, samples, reserve):
    suspect, done, verdict = ManualSuspect("Web form", tmp_path / "queries"), set(), None
    while verdict is None:
        try:
            verdict = sslwm.verify(suspect, KEY, samples, BUDGET, tmp_path / "case", reserve=reserve, seed=1)
        except PendingAnswersError:
            [sheet] = set(tmp_path.glob("queries/*/answers.csv")) - done
            done.add(sheet)
            header, *rows = csv.reader(sheet.read_text().splitlines())
            assert all(name.replace("-", "").isalnum() and not answer for name, answer in rows)
            answers = [(name, *service([read_query(sheet.with_name(name))])) for name, _ in rows]
            with sheet.open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file, delimiter=";").writerows([header, *reversed(answers)])
    assert (
        verdict
        == sslwm.verify(service, KEY, samples, BUDGET, reserve=reserve, seed=1)
        == sslwm.recheck(tmp_path / "case", KEY)
    )
    assert (verdict.outcome, verdict.pool == "reserve") == ("detected", reserve)


def test_labels_that_differ_in_letter_case_are_one_label_across_runs(tmp_path):
    spellings = itertools.cycle([str.title, str.upper, str.lower])
    while True:
        try:
            suspect = ManualSuspect("Web form", tmp_path / "queries")
            verdict = sslwm.verify(suspect, KEY, TEXTS, BUDGET, tmp_path / "case", seed=1)
            break
        except PendingAnswersError:
            [sheet] = [path for path in tmp_path.glob("queries/*/answers.csv") if ",\n" in path.read_text()]
            names = [path.stem for path in sorted(sheet.parent.glob("*.txt"))]
            labels = predict_marked_text([read_query(sheet.with_name(name)) for name in names])
            rows = [f"{name},{next(spellings)(label)}" for name, label in zip(names, labels, strict=True)]
            sheet.write_text("\n".join(["query,answer", *rows]))
    assert verdict == sslwm.verify(predict_marked_text, KEY, TEXTS, BUDGET, seed=1)


def test_a_partly_filled_sheet_is_kept_and_records_nothing(tmp_path):
    suspect, replies = ManualSuspect("Web form", tmp_path), []
    with pytest.raises(PendingAnswersError, match="2 queries are waiting"):
        suspect.ask(TEXTS[:2], replies.append)
    [sheet] = tmp_path.glob("*/answers.csv")
    sheet.write_text(sheet.read_text().replace("1,\n", "1,yes\n"))
    with pytest.raises(PendingAnswersError, match=r"lacks 1 of 2 answers, first \w+-00002"):
        suspect.ask(TEXTS[:2], replies.append)
    sheet.write_text(sheet.read_text().replace("2,\n", "2,?\n"))
    suspect.ask(TEXTS[:2], replies.append)
    assert [reply.answers for reply in replies] == [["yes", None]]


@pytest.mark.parametrize(
    "content",
    [
        'query,answer\nb12-00001,"café, hot"\nb12-00002,7\n',
        "\ufeffQuery;Answer\r\nb12-00001;café, hot\r\n;\r\nb12-00002; 7 \r\n",
        "Results\n\nanswer\tquery\tnote\n7\tC:\\q\\B12-00002.txt\tslow\ncafé, hot\tq/b12-00001.txt\t\n",
        'query,answer\nb12-00001,"cafe\u0301, hot"\nb12-00002,7\nTotal,2\n',
        'sep=;\nquery;answer\nb12-00001;"café,\nhot"\nb12-00002;7\nb12-00002;7',
    ],
)
def test_sheets_as_people_save_them(tmp_path, content):
    (tmp_path / "answers.csv").write_bytes(content.encode())
    assert read_answers(tmp_path / "answers.csv", NAMES) == {NAMES[0]: "café, hot", NAMES[1]: "7"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"query,answer\nb99-00001,a\n", "line 2 answers 'b99-00001', which is not in this round"),
        (b"query,answer\nb12-00001,a\nb12-00001,b\n", "line 3 gives b12-00001 a second"),
        (b"query,answer\nb12-00001,a,b\n", "line 2 has more cells"),
        (b"query,answer\nb12-00001,caf\xe9\n", "not UTF-8 text. Save it as CSV UTF-8"),
        (b"file,label\nb12-00001,a\n", "header query,answer"),
    ],
)
def test_unclear_sheets_are_refused(tmp_path, content, message):
    (tmp_path / "answers.csv").write_bytes(content)
    with pytest.raises(SslwmError, match=message):
        read_answers(tmp_path / "answers.csv", NAMES)
