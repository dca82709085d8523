import csv
import json
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.errors import SslwmError
from sslwm.samples.source import open_samples
from tests.samples.helpers import (
    SEED,
    TEXTS,
    draw_all,
    encode_as,
    format_csv,
    get_error_message,
    make_noise_image,
    write_file,
    write_table,
)

ROWS = [[index, text, "good"] for index, text in enumerate(TEXTS)]
HEADER = ["id", "text", "label"]
CLEAN_CSV = format_csv([HEADER, *ROWS], lineterminator="\n")
parametrize_table_formats = pytest.mark.parametrize(
    "suffix", ["csv", "tsv", "jsonl", "json", "parquet", "arrow", "xlsx"]
)

CSV_VARIANTS = {
    "semicolons": format_csv([HEADER, *ROWS], delimiter=";"),
    "tabs": format_csv([HEADER, *ROWS], delimiter="\t"),
    "pipes": format_csv([HEADER, *ROWS], delimiter="|"),
    "all quoted": format_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "BOM": "\ufeff" + format_csv([["text"], *([text] for text in TEXTS)], quoting=csv.QUOTE_ALL),
    "old Mac": CLEAN_CSV.replace("\n", "\r"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "title": "Reviews, spring\n\n" + CLEAN_CSV,
    "title that is a standard name": "Text\n" + CLEAN_CSV,
    "padded title": "Reviews,,\n,,\n" + CLEAN_CSV,
    "title as wide as the table": format_csv(
        [["Reviews", " spring"], ["text", "n"], *([text, 1] for text in TEXTS)]
    ),
    "export details": "Source,web,x\nExported by,Jane,y\n\n" + CLEAN_CSV,
    "group name that is a standard name": "Review,,Rating\n" + CLEAN_CSV,
    "code fence": "```csv\n" + format_csv([["text", "n"], *([text, 1] for text in TEXTS)]) + "```",
    "sep line": "sep=;\n" + format_csv([HEADER, *ROWS], delimiter=";"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,\n"),
    "concatenated files": CLEAN_CSV + CLEAN_CSV,
    "concatenated files with titles": 2 * ("Reviews, spring\n" + CLEAN_CSV),
    "concatenated files with a BOM": 2
    * ("\ufeff" + format_csv([["text", "n"], *([text, 1] for text in TEXTS)])),
    "header repeated in capitals": CLEAN_CSV + "ID,TEXT,Label\n",
    "totals": CLEAN_CSV + "Subtotal,6,\n,Total:,all\nGrand Total,12,\n",
    "group names above the header": "Key,Inputs,\n" + CLEAN_CSV,
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "spaced header": CLEAN_CSV.replace("id,text,label", "ID, Text , Label"),
    "data frame index": format_csv([["", "Sentence", "y"], *ROWS]),
    "nonstandard name": "Title\n"
    + format_csv([["n", "utterance", "x"], *([1, text, "1e3"] for text in TEXTS)]),
    "label that is a standard name": format_csv(
        [["label", "utterance"], *(["question", text] for text in TEXTS)]
    ),
    "one column, unquoted": "\n".join(["text", *TEXTS]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_yield_the_same_texts(tmp_path, caplog, variant):
    assert draw_all(write_file(tmp_path / "t.CSV", CSV_VARIANTS[variant])) == draw_all(TEXTS)
    assert not caplog.records


def test_second_header_is_skipped_and_reported(tmp_path):
    samples = open_samples(
        write_file(tmp_path / "t.csv", format_csv([HEADER, ["Number", "The review", ""], *ROWS]))
    )
    assert samples.draw(99, SEED) == draw_all(TEXTS)
    assert list(samples.unreadable) == [f"{tmp_path}/t.csv line 2"]


def test_texts_that_only_resemble_a_total_or_a_header_are_kept(tmp_path):
    rows = [
        ["total", "Total waste of time", ""],
        ["total", "12 for the text", 1],
        ["x", "text me", 2],
        ["x", "ok", 3],
    ]
    table = write_file(tmp_path / "t.csv", format_csv([["label", "text", "stars"], *rows]))
    assert draw_all(table) == draw_all([row[1] for row in rows])


def test_quoted_line_breaks_stay_in_the_text(tmp_path):
    assert draw_all(write_file(tmp_path / "t.csv", 'text,n\r\n"one\r\n\r\ntwo",1\r\n')) == ["one\n\ntwo"]


def test_tsv_quotes_may_be_literal(tmp_path):
    table = write_file(tmp_path / "t.tsv", 'sentence\tlabel\n"No," he said\t1\n"Unclosed\t0\nlast\t1\n')
    assert sorted(draw_all(table)) == ['"No," he said', '"Unclosed', "last"]


def test_unclosed_csv_quote_is_rejected(tmp_path):
    assert "after line 2" in get_error_message(
        write_file(tmp_path / "t.csv", 'text,n\nfine,1\n"oops,2\nmore,3\n')
    )


def test_row_with_too_many_cells_is_reported(tmp_path):
    samples = open_samples(write_file(tmp_path / "t.csv", "text,n\nfine,1\nwell, then,2\nshort\n"))
    assert sorted(samples.draw(9, SEED)) == ["fine", "short"]
    assert list(samples.unreadable) == [f"{tmp_path}/t.csv line 3"]


def test_a_missing_header_is_refused(tmp_path):
    assert "add a header row" in get_error_message(write_file(tmp_path / "t.csv", format_csv(ROWS)))


@parametrize_table_formats
def test_ambiguous_column_error_lists_the_columns(tmp_path, suffix):
    table = write_table(tmp_path / f"t.{suffix}", Title=["a title"], Abstract=["an abstract"])
    assert all(part in get_error_message(table) for part in ("'Title', 'Abstract'", "--column"))
    assert draw_all(table, column="abstract") == ["an abstract"]
    assert "--column" in get_error_message(table, column="summary")


@parametrize_table_formats
def test_pairs_are_read_only_with_pair_column(tmp_path, suffix):
    table = write_table(tmp_path / f"t.{suffix}", text=["first"], text_pair=["second"], label=[1])
    assert draw_all(table) == ["first"]
    assert draw_all(table, pair_column="TEXT_PAIR") == [("first", "second")]
    assert "--pair-column" in get_error_message(table, pair_column="other")


def test_images_with_captions_require_the_column_option(tmp_path):
    table = write_table(tmp_path / "t.parquet", image=[encode_as(make_noise_image(0))], text=["a caption"])
    assert "--column" in get_error_message(table)
    assert draw_all(table, column="image") == [make_noise_image(0)]


def test_image_paths_outside_the_table_directory_are_skipped(tmp_path):
    outside_path = write_file(tmp_path / "private.png", encode_as(make_noise_image(0)))
    write_file(tmp_path / "set/in/own.png", encode_as(make_noise_image(1)))
    names = ["../private.png", str(outside_path), "in\\own.png", "missing.png"]
    samples = open_samples(write_table(tmp_path / "set/t.csv", path=names))
    assert samples.draw(9, SEED) == [make_noise_image(1)]
    assert len(samples.unreadable) == 3


def test_invalid_json_lines_are_skipped_and_reported(tmp_path):
    lines = ['{"text": "cut', "[" * 100_000, '{"other": 1}', '{"text": null}', "", '"bare"']
    lines += [json.dumps({"text": text}) for text in TEXTS]
    samples = open_samples(write_file(tmp_path / "t.jsonl", "\ufeff" + "\r\n".join(lines)))
    assert samples.draw(99, SEED) == draw_all(["bare", *TEXTS])
    assert [name[-6:] for name in samples.unreadable] == ["line 1", "line 2", "line 3"]


@pytest.mark.parametrize(
    "content",
    [
        "[1, 2]",
        json.dumps({"secret": "0123", "version": 1}, indent=2),
        json.dumps({"description": "A set of short reviews", "data": [{"text": "a review"}]}),
        json.dumps({"data": ["a review"] * 200_000}),
    ],
    ids=["numbers", "object", "one-line document", "long one-line document"],
)
def test_other_json_is_refused_without_being_quoted(tmp_path, content):
    file = write_file(tmp_path / "t.json", content)
    assert get_error_message(file) == (
        f"{file} is neither a JSON array of records nor JSON Lines. "
        'Write [{"text": ...}, ...], or one such object per line.'
    )


def test_other_parquet_columns_are_not_decoded(tmp_path):
    times = pa.array([1], pa.timestamp("ns"))
    table = write_table(tmp_path / "t.parquet", said=pa.array(["words"]).dictionary_encode(), when=times)
    assert draw_all(table) == ["words"]
    assert "--column" in get_error_message(write_table(tmp_path / "t.parquet", when=times))


def test_a_truncated_parquet_file_is_refused(tmp_path):
    table = write_table(tmp_path / "t.parquet", text=TEXTS)
    assert "damaged" in get_error_message(write_file(table, table.read_bytes()[:-20]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(["csv", "tsv", "jsonl", "json", "parquet", "arrow", "xlsx"]),
    st.integers(0, 1500),
    st.binary(min_size=1, max_size=3),
)
def test_corrupt_table_yields_texts_or_a_one_line_error(tmp_path_factory, suffix, offset, corruption):
    table = write_table(tmp_path_factory.getbasetemp() / f"damaged.{suffix}", text=TEXTS, n=[1] * len(TEXTS))
    content = table.read_bytes()
    offset %= len(content)
    try:
        drawn = draw_all(
            write_file(table, content[:offset] + corruption + content[offset + len(corruption) :])
        )
    except SslwmError as error:
        assert "\n" not in str(error)
    else:
        assert all(isinstance(text, str) and text for text in drawn)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
@pytest.mark.parametrize("topic", ["text", "image", "Review"])
def test_data_cell_with_a_standard_name_is_not_the_header(tmp_path, suffix, topic):
    topics = ["billing", topic, *(f"topic{letter}" for letter in "abcdefghij")]
    assert draw_all(write_table(tmp_path / f"t.{suffix}", review=TEXTS, topic=topics)) == draw_all(TEXTS)
    table = write_table(tmp_path / f"t.{suffix}", utterance=["hello", "hi", *TEXTS[2:]], topic=topics)
    assert "'utterance', 'topic'" in get_error_message(table)
    assert len(draw_all(table, column="utterance")) == len(TEXTS)


def test_requested_column_is_not_matched_by_a_data_cell(tmp_path):
    table = write_table(tmp_path / "t.csv", review=TEXTS, topic=["billing", "text"] * 6)
    assert "no columns named 'text'" in get_error_message(table, column="text")


def test_ambiguous_header_requires_the_column_option(tmp_path):
    rows = [
        ["Source", "web"],
        ["Exported by", "Jane"],
        ["text", "label"],
        *([text, "good"] for text in TEXTS),
    ]
    table = write_file(tmp_path / "t.csv", format_csv(rows))
    assert all(part in get_error_message(table) for part in ("line 3", "--column"))
    assert draw_all(table, column="text") == draw_all(TEXTS)


def test_missing_header_is_refused_even_if_the_first_text_is_short(tmp_path):
    rows = [["Great film", 1], *([text, 0] for text in TEXTS)]
    assert "add a header row" in get_error_message(write_file(tmp_path / "t.csv", format_csv(rows)))


@parametrize_table_formats
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("filename", [f"{letter}.pdf" for letter in "abcdefghijkl"]),
        ("review", [4, 5] * 6),
        ("image", [0, 1] * 6),
    ],
)
def test_standard_name_with_other_values_is_not_selected(tmp_path, suffix, name, values):
    table = write_table(tmp_path / f"t.{suffix}", **{name: values}, comment=TEXTS)
    assert draw_all(table) == draw_all(TEXTS)


@pytest.mark.parametrize(
    "columns",
    [
        {"content": ["video", "audio"] * 6, "comment": TEXTS},
        {"text": ["yes", "no"] * 6, "comment": TEXTS},
        {"sentiment": ["positive", "negative"] * 6, "score": range(12)},
        {"url": [f"https://example.com/{letter}" for letter in "abcdefghijkl"]},
        {"author": [f"Jane {letter}" for letter in "abcdefghijkl"], "comment": [""] * 12},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_labels_and_identifiers_are_not_inferred_as_inputs(tmp_path, columns):
    assert "--column" in get_error_message(write_table(tmp_path / "t.csv", **columns))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("closing_index", [4, 25])
@pytest.mark.parametrize("labels", [("0", "1"), ("good", "bad")])
@pytest.mark.parametrize("order", [1, -1], ids=["text first", "text last"])
def test_two_stray_quotes_do_not_merge_rows(tmp_path, delimiter, closing_index, labels, order):
    texts = [f"Parcel {index} was on time" for index in range(30)]
    texts[3] = '"' + texts[3]
    texts[closing_index] += ' and measures 27"'
    rows = [("sentence", "label"), *((text, labels[index % 2]) for index, text in enumerate(texts))]
    table = write_file(tmp_path / "t.csv", "".join(delimiter.join(row[::order]) + "\n" for row in rows))
    assert draw_all(table) == draw_all(texts)


@pytest.mark.parametrize("text", ["Dear Sir, hello\nthanks", "Hi\nthere,you", "a, b\nc, d\ne, f", "x,y\nz"])
@pytest.mark.parametrize("order", [1, -1], ids=["text first", "text last"])
@pytest.mark.parametrize("label", ["1", "good"])
def test_multiline_text_with_delimiters_is_not_split(tmp_path, text, order, label):
    rows = [("text", "label"), *((value, label) for value in [*TEXTS, text])]
    table = write_file(tmp_path / "t.csv", format_csv(row[::order] for row in rows))
    assert draw_all(table) == draw_all([*TEXTS, text])


def test_literal_tsv_quote_after_many_rows_is_accepted(tmp_path):
    lines = ["text\tlabel", *["same\t0"] * 6000, '"No," he said\t1']
    assert sorted(draw_all(write_file(tmp_path / "t.tsv", "\n".join(lines)))) == ['"No," he said', "same"]


def test_text_file_with_a_header_is_read_as_a_table(tmp_path):
    table = write_file(tmp_path / "export.txt", format_csv([HEADER, *ROWS], delimiter="\t"))
    assert draw_all(table) == draw_all(table, column="text") == draw_all(TEXTS)
    lines = ["Question, answer", *TEXTS]
    assert draw_all(write_file(tmp_path / "lines.txt", "\n".join(lines))) == draw_all(lines)
