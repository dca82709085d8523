import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.lineup.queries import MAX_ITEMS, ItemList
from sslwm.suspects.item_lists import MAX_NAME_LENGTH
from sslwm.suspects.predictions import PredictionParser, ResponseParseError, merge_schemas

parse = PredictionParser("auto").parse
Document = dataclasses.make_dataclass("Document", ["id", "page_content"])
RANKED, SCORED = ItemList(("b", "a")), ItemList(("b", "a"), (0.5, 0.25))
WORDS = ItemList(("PER", "O"), mentions=("Ann", "left"), is_ranked=False)
OFFSETS = ItemList(("PER",), mentions=((0, 3),), is_ranked=False)
SET = ItemList(("a", "b"), is_ranked=False)

# Each builds one form of output from (name, score) pairs.
LIST_FORMS = {
    "strings": lambda pairs: [name for name, _ in pairs],
    "wrapped strings": lambda pairs: {"ids": [[name for name, _ in pairs]]},
    "integers": lambda pairs: list(range(len(pairs))),
    "pairs": lambda pairs: [list(pair) for pair in pairs],
    "mapping": dict,
    "labels": lambda pairs: [{"label": name} for name, _ in pairs],
    "scored labels": lambda pairs: [{"label": name, "score": score} for name, score in pairs],
    "hits": lambda pairs: {"hits": [{"id": name, "score": score} for name, score in pairs]},
    "parallel arrays": lambda pairs: {
        "tags": [name for name, _ in pairs],
        "scores": [score for _, score in pairs],
    },
    "spans": lambda pairs: [{"entity": name, "start": 0, "end": 1} for name, _ in pairs],
    "word pairs": lambda pairs: [["word", name] for name, _ in pairs],
}
PAIR_LISTS = st.lists(st.tuples(st.sampled_from(["a", "b", "LOC"]), st.floats(0, 1)), max_size=3)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([], ItemList(())),
        ({"tags": set()}, ItemList(())),
        (("b", "a"), RANKED),
        ([["b", "a"]], RANKED),
        ({"answer": "It is b.", "sources": [{"url": "b"}, {"url": "a"}]}, RANKED),
        ([Document(None, "b"), Document(None, "a")], RANKED),
        ([(Document("b", "text"), np.float32(0.5)), (Document("a", "text"), np.float32(0.25))], SCORED),
        ({"hits": {"total": 9, "hits": [{"_id": "b", "_score": 0.5}, {"_id": "a", "_score": 0.25}]}}, SCORED),
        ({"ids": [["b", "a"]], "distances": [[0.5, 0.25]], "documents": [["x", "y"]]}, SCORED),
        ([{"topic": "b", "confidence": 0.5}, {"topic": "a", "confidence": 0.25}], SCORED),
        ([{"id": "b", "score": None}, {"id": "a", "score": 1}], RANKED),
        ({"results": [{"index": 1, "relevance_score": 0.5}]}, ItemList(("1",), (0.5,))),
        ([2**60, 2**60 + 1], ItemList((str(2**60), str(2**60 + 1)))),
        ({"b", "a"}, SET),
        ({"b": True, "c": False, "a": True}, SET),
        ([("Ann", "PER"), ("left", "O")], WORDS),
        ({"tokens": ["Ann", "left"], "ner_tags": ["PER", "O"]}, WORDS),
        ([{"word": "Ann", "entity": "PER", "start": None}, {"word": "left", "entity": "O"}], WORDS),
        ([{"entity_group": "PER", "score": 0.9, "word": "ann", "start": 0, "end": 3}], OFFSETS),
        ({"text": "Ann", "ents": [{"label": "PER", "start": 0, "end": 3}]}, OFFSETS),
        ({"entities": [(0, 3, "PER")]}, OFFSETS),
    ],
    ids=str,
)
def test_every_list_format_is_parsed(output, expected):
    assert parse(output).answer == expected


@pytest.mark.parametrize("form", ["pairs", "mapping", "scored labels", "parallel arrays"])
def test_the_top_label_keeps_all_scores_unless_a_label_is_requested(form):
    output = LIST_FORMS[form]([("a", 0.25), ("b", 0.5)])
    assert (parse(output).answer, parse(output).answer.items) == ("b", SCORED)
    assert type(PredictionParser("label").parse(output).answer) is str


@settings(derandomize=True, max_examples=30, deadline=None)
@given(PAIR_LISTS, PAIR_LISTS)
def test_lists_of_any_length_have_compatible_schemas(pairs, other_pairs):
    for build_output in LIST_FORMS.values():
        assert merge_schemas(parse(build_output(pairs)).schema, parse(build_output(other_pairs)).schema)


@pytest.mark.parametrize(
    ("output", "other_output"),
    [
        ([0.5, 0.25], []),
        ([0.5] * 2, [0.5] * 20),
        ("cat", []),
        ({"tags": ["a"]}, {"hits": []}),
        (["a"], [1, 2]),
    ],
    ids=str,
)
def test_other_schemas_conflict(output, other_output):
    assert merge_schemas(parse(output).schema, parse(other_output).schema) is None


@pytest.mark.parametrize("name", ["price", "output", "predicted_value"])
def test_a_single_number_in_any_field_keeps_its_value(name):
    assert parse({name: -3.5}).answer.items == ItemList((name,), (-3.5,))


def test_long_lists_and_names_are_truncated_but_stay_distinct():
    names = parse([f"{'x' * 5000}{index}" for index in range(2 * MAX_ITEMS)]).answer.names
    assert len(set(names)) == MAX_ITEMS and max(map(len, names)) < 2 * MAX_NAME_LENGTH


@pytest.mark.parametrize(
    "output",
    [[{"error": "busy"}], [{"message": "busy"}], {"detail": [{"msg": "bad"}]}, {"error": "busy", "hits": []}],
    ids=str,
)
def test_an_error_is_never_a_list(output):
    with pytest.raises(ResponseParseError):
        parse(output)
