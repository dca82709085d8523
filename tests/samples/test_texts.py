import pytest

from tests.samples.helpers import TEXTS, draw_all, get_error_message, write_file


def test_a_text_file_has_a_sample_on_each_line(tmp_path):
    file = write_file(tmp_path / "t.txt", "\ufeff" + " \r\n\r\n".join(TEXTS + TEXTS))
    assert draw_all(file) == draw_all(TEXTS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "content"), [("t.txt", "café"), ("t.csv", "text\ncafé"), ("t.jsonl", '{"text": "café"}')]
)
def test_other_encodings_require_the_encoding_option(tmp_path, name, content, encoding):
    file = write_file(tmp_path / name, content.encode(encoding))
    assert "--encoding" in get_error_message(file)
    assert draw_all(file, encoding=encoding) == ["café"]


def test_invalid_byte_after_many_lines_is_rejected(tmp_path):
    assert "--encoding" in get_error_message(write_file(tmp_path / "t.txt", b"fine\n" * 5000 + b"caf\xe9"))


@pytest.mark.parametrize("encoding", ["klingon", "zip"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    assert "no text encoding" in get_error_message(write_file(tmp_path / "t.txt", "fine"), encoding=encoding)


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.txt", "{}\n"), ("t.csv", '"text","n"\n"{}",1\n'), ("t.jsonl", '{{"text": "{}"}}\n')],
)
def test_byte_order_marks_in_concatenated_files_are_removed(tmp_path, caplog, name, content):
    texts = ["first part", "second part"]
    file = write_file(tmp_path / name, "".join("\ufeff" + content.format(text) for text in texts) + "\ufeff")
    assert (draw_all(file), caplog.records) == (draw_all(texts), [])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["Plain words here", "Просто слова здесь"], ids=["Latin", "Cyrillic"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("t.txt", "{}\n"), ("t.csv", "text\n{}\n"), ("t.jsonl", '{{"text": "{}"}}\n'), ("t.json", '["{}"]')],
)
def test_wide_encoding_without_a_byte_order_mark_is_refused(tmp_path, name, content, text, encoding):
    file = write_file(tmp_path / name, content.format(text).encode(encoding))
    assert "--encoding" in get_error_message(file)
    assert "--encoding" in get_error_message(file, encoding="latin-1")
    assert draw_all(file, encoding=encoding) == [text]


def test_utf_16_documents_and_appended_lines_are_refused(tmp_path):
    for index, text in enumerate(TEXTS[4:]):
        write_file(tmp_path / f"documents/{index}.txt", text.encode("utf-16-le"))
    assert "--encoding" in get_error_message(tmp_path / "documents")
    content = b"A first line\n" * 100 + "Appended by another program\n".encode("utf-16-le")
    assert "--encoding" in get_error_message(write_file(tmp_path / "t.txt", content))


def test_nul_padding_is_not_taken_for_utf_16(tmp_path):
    lines = [text.ljust(40, "\0") for text in TEXTS]
    assert draw_all(write_file(tmp_path / "t.txt", "\n".join(lines))) == draw_all(lines)
