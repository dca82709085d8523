"""report.html, rendered from constructed results."""

import re

import pytest
from PIL import Image

from sslwm.audit.detectors.results import DetectorResult, Picture, Reading
from sslwm.audit.report import render_audit_report
from sslwm.audit.results import AttackResult, Audit, DetectedCopy, Dispute, SkippedStep, TaskSummary

MARKUP = '"><script>{0}{{7*7}}</script>\u202e'
REASON = "every prediction was the same"


def make_result(name, accuracy_drop, p_value, text="Do something"):
    is_detected = p_value <= 1e-6
    return AttackResult(
        outcome="detected" if is_detected else "not detected",
        p_value=p_value,
        queries=500,
        copies=[DetectedCopy(index=0, licensee=text, p_value=p_value)] * is_detected,
        reason=text,
        name=name,
        summary=text,
        detail=text,
        accuracy=0.9 - accuracy_drop,
        accuracy_drop=accuracy_drop,
        drop_error=0.01,
        cpu_seconds=1,
    )


def make_inconclusive_result(name):
    return make_result(name, 0, 1).model_copy(update={"outcome": "inconclusive", "reason": REASON})


def make_audit(attacks, text="signs", **fields):
    settings = {"choices": {"epochs": 2, "batch_size": 16, "input_size": None, "seed": 0}, "precision": text}
    return Audit.model_construct(
        model=text,
        task=TaskSummary(name=text, modality="image", classes=2, train=100, test=100),
        settings=settings,
        attacks=attacks,
        **({"baseline": make_result("frozen", 0, 1e-12)} | fields),
    )


def render(attacks, text="signs", **fields):
    return render_audit_report(make_audit(attacks, text, **fields)).decode()


@pytest.mark.parametrize(
    ("attacks", "expected"),
    [
        ([], "No attack has been run"),
        ([make_result("blur", 0.01, 1e-9)], "No removal found"),
        ([make_result("blur", 0.03, 1)], "Removing the mark costs accuracy"),
        ([make_result("blur", 0.02, 1)], "It costs the thief 2.0 &plusmn; 1.0 points"),
        ([make_result("blur", -0.02, 1)], "It costs the thief no accuracy"),
        ([make_inconclusive_result("blur")], "The mark can be removed cheaply"),
        ([make_inconclusive_result("blur")], f"leaves the owner without proof: {REASON}"),
    ],
)
def test_the_headline_describes_the_cheapest_removal(attacks, expected):
    assert expected in render(attacks)


def test_an_inconclusive_baseline_is_not_reported_as_unmarked():
    html = render([], baseline=make_inconclusive_result("frozen"))
    assert "verdict is inconclusive" in html and REASON in html and "No mark" not in html


def test_the_headline_lists_skipped_attacks():
    html = render([make_result("blur", 0, 1e-9)], skipped=[SkippedStep(name="int8", reason="No extra.")])
    assert "int8" in html.partition("</header>")[0]


def test_a_baseline_without_the_mark_is_a_removal_even_if_it_was_not_selected():
    audit = make_audit([make_result("frozen", 0.1, 1e-9)], baseline=make_result("adamw-1e-3", 0, 1))
    assert audit.cheapest_removal == "adamw-1e-3"


@pytest.mark.parametrize(
    ("on_thief_model", "on_owner_model", "expected"),
    [
        ("detected", "not detected", "so the owner's came first"),
        ("not detected", "not detected", "the thief has no claim"),
        ("detected", "inconclusive", "do not show which mark came first"),
        ("inconclusive", "not detected", "do not show which mark came first"),
        ("detected", "detected", "do not show which mark came first"),
    ],
)
def test_an_inconclusive_verdict_settles_no_dispute(on_thief_model, on_owner_model, expected):
    verdicts = {
        "detected": make_result("", 0, 1e-9),
        "not detected": make_result("", 0, 1),
        "inconclusive": make_inconclusive_result(""),
    }
    result = make_result("overwrite", 0, 1e-9)
    result.dispute = Dispute(on_thief_model=verdicts[on_thief_model], on_owner_model=verdicts[on_owner_model])
    assert expected in render([result])


def test_removals_are_sorted_by_drop_and_other_attacks_by_p_value():
    results = {"strong": (0, 1e-15), "costly": (0.4, 1), "weak": (0.2, 1e-7), "free": (0, 0.1)}
    html = render([make_result(name, *result) for name, result in results.items()])
    assert re.findall(r"<td><code>(\w+)", html) == ["free", "costly", "weak", "strong"]


def test_labels_stay_inside_the_plot_when_all_points_coincide():
    html = render([make_result(f"attack-{index}", 0, 1) for index in range(50)])
    y_positions = [float(y) for y in re.findall(r'class="name" x="[^"]+" y="([^"]+)"', html)]
    assert len(set(y_positions)) == 10 and min(y_positions) > 0


def test_markup_is_escaped_in_every_field():
    picture = Picture.from_image(Image.new("RGB", (4, 4)), MARKUP)
    reading = Reading(flagged=True, figures={MARKUP: 0.5}, pictures=[picture])
    texts = dict.fromkeys(("name", "title", "rule", "summary"), MARKUP)
    readings = dict.fromkeys(("marked", "unmarked", "planted"), reading)
    html = render(
        [make_result(MARKUP, 0, p_value, MARKUP) for p_value in (1, 1e-9)],
        MARKUP,
        skipped=[SkippedStep(name=MARKUP, reason=MARKUP)],
        detectors=[
            DetectorResult(**texts, outcome="found", readings=readings),
            DetectorResult(**texts, outcome="skipped"),
        ],
    )
    assert "<script" not in html and "\u202e" not in html
    assert html.count("&lt;script&gt;") == html.count("{0}{{7*7}}") > 20
