import datetime

import pytest
from openpyxl import Workbook, load_workbook

from sslwm.samples import excel_reader
from tests.samples.helpers import TEXTS, draw_all, get_error_message, write_file, write_workbook

ROWS = [
    ["id", "Text", "date"],
    *([index, text, datetime.date(2024, 3, 1)] for index, text in enumerate(TEXTS)),
]
NOTES = [["Notes"], ["Exported from the shop on Monday"]]
WORKBOOKS = {
    "title": {"Data": [["Reviews of spring"], [], *ROWS]},
    "offset": {"Data": [[], *([None, *row] for row in ROWS)]},
    "empty rows and totals": {"Data": [*ROWS[:5], [], [None, " "], *ROWS[5:], ["Total", 12]]},
    "error cell": {"Data": [*ROWS, [12, "#N/A"]]},
    "notes first": {"Notes": NOTES, "Data": ROWS},
    "notes last": {"Data": ROWS, "Notes": NOTES, "Empty": []},
    "splits": {"Train": ROWS[:8], "Test": [ROWS[0], *ROWS[8:]]},
}


@pytest.mark.parametrize("variant", WORKBOOKS)
def test_workbook_variants_yield_the_same_texts(tmp_path, variant):
    assert draw_all(write_workbook(tmp_path / "t.XLSX", **WORKBOOKS[variant])) == draw_all(TEXTS)


def test_worksheets_with_different_columns_require_the_column_option(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", Data=ROWS, Other=[["remark"], *[["Not a review at all"]] * 9])
    assert all(part in get_error_message(path) for part in ("sheet 'Other'", "--column"))
    assert draw_all(path, column="text") == draw_all(TEXTS)


def test_hidden_worksheet_and_lock_file_are_not_read(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", Data=ROWS, Private=[["text"], ["An internal remark"]])
    workbook = load_workbook(path)
    workbook["Private"].sheet_state = "hidden"
    workbook.save(path)
    write_file(tmp_path / "~$t.xlsx", "lock")
    assert draw_all(tmp_path) == draw_all(TEXTS)


def test_escaped_carriage_return_is_decoded(tmp_path):
    assert draw_all(write_workbook(tmp_path / "t.xlsx", Data=[["text"], ["one_x000D_\ntwo"]])) == ["one\ntwo"]


def test_sparse_worksheet_over_the_cell_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(excel_reader, "MAX_WORKBOOK_CELLS", 100_000)
    workbook = Workbook()
    workbook.active["XFD1048576"] = "text"
    workbook.save(tmp_path / "t.xlsx")
    assert "over 100,000 cells" in get_error_message(tmp_path / "t.xlsx")


def test_empty_or_invalid_workbook_is_refused(tmp_path):
    assert "no rows" in get_error_message(write_workbook(tmp_path / "t.xlsx", Data=[]))
    assert "not an unencrypted .xlsx" in get_error_message(write_file(tmp_path / "t.xlsx", "text\nwords"))
