import html
import os
import re
import shutil
import subprocess

import pytest

import sslwm
from sslwm.reports.escaping import escape_control_characters
from sslwm.reports.formatting import format_odds, round_up_p_value
from sslwm.suspects.protocol import Reply
from tests.cases.simulated import BUDGET, KEY, TEXTS, predict_innocent, predict_marked_text

HOSTILE = '</td><script>document.title="ran"</script><img src=x onerror=alert(1)><!--case-digest-->'


class HostileSuspect:
    def settings(self):
        return {"name": HOSTILE, HOSTILE: [HOSTILE]}

    def ask(self, inputs, record):
        record(Reply([0], [None] * len(inputs[:1]), error=HOSTILE + "\x1b[2J"))
        labels = [f"\u202e\ud800{label}{HOSTILE}" for label in predict_marked_text(inputs[1:])]
        record(Reply(range(1, len(inputs)), labels))


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    case = tmp_path_factory.mktemp("case")
    samples = [f"{text} {HOSTILE}" for text in TEXTS]
    verdict = sslwm.verify(HostileSuspect(), KEY, samples, BUDGET, case, picked_by=HOSTILE, seed=1)
    assert sslwm.recheck(case, KEY) == verdict
    return case / "report.html"


def test_the_page_is_self_contained_and_escaped(hostile_report):
    page = hostile_report.read_text()
    assert not re.search(r"<(script|img|link|a)\b|url\(|[\x1b\u202e]", page)
    assert r"\u202e\ud800" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_hostile_text_stays_text_in_chromium(hostile_report, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", hostile_report.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>Watermark verification: detected</title>" in dom
    assert not re.search("<script|<img", dom)
    assert dom.count(html.escape(HOSTILE, quote=False)) >= 4


@pytest.mark.parametrize(("suspect", "bars"), [(predict_marked_text, 16), (predict_innocent, 0)])
def test_only_a_detected_live_set_is_shown(tmp_path, suspect, bars):
    sslwm.verify(suspect, KEY, TEXTS, BUDGET, tmp_path, seed=1)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<rect") == 128
    assert page.count('<rect class="live"') == page.count('<circle class="live"') == bars
    assert ("Ranks, copy" in page) == bool(bars)


@pytest.mark.parametrize("seed", [None, b"mine"])
def test_the_report_says_who_chose_the_samples_and_the_seed(tmp_path, seed):
    sslwm.verify(predict_innocent, KEY, TEXTS, 20, tmp_path, seed=seed, picked_by="The arbiter")
    page = (tmp_path / "report.html").read_text()
    assert "<bdi>The arbiter</bdi>" in page
    assert ("The verifier chose the seed" in page) == (seed is not None)


@pytest.mark.parametrize(
    ("p_value", "bound", "words"),
    [
        (9.4e-7, 9.4e-7, "one million"),
        (3.41e-8, 3.5e-8, "ten million"),
        (9.95e-13, 1e-12, "a hundred billion"),
        (3.43e-19, 3.5e-19, "one million trillion"),
    ],
)
def test_figures_never_overstate(p_value, bound, words):
    assert (float(round_up_p_value(p_value)), format_odds(p_value)) == (bound, words)


def test_control_characters_are_escaped():
    assert escape_control_characters("é猫\x1b[2J\r\n\x9b") == r"é猫\x1b[2J\r\n\x9b"
    assert escape_control_characters("abcdef", 3) == "abc…"
