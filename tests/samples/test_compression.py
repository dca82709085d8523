import io
import zipfile
from compression import bz2, gzip, lzma, zstd

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sslwm.samples import parquet_reader
from sslwm.samples.source import open_samples
from tests.samples.helpers import SEED, TEXTS, draw_all, get_error_message, write_file, write_table


def compress_zip(content, names=("data", "__MACOSX/._data")):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": zstd.compress,
    "zip": compress_zip,
}
parametrize_compression = pytest.mark.parametrize("compression", COMPRESSORS)


def write_texts(path, texts):
    if path.suffix == ".txt":
        return write_file(path, "\n".join(texts))
    return write_table(path, id=range(len(texts)), text=texts)


def compress_file(path, compression):
    return write_file(
        path.with_name(f"{path.name}.{compression}"), COMPRESSORS[compression](path.read_bytes())
    )


@parametrize_compression
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "txt"])
def test_compressed_file_yields_the_same_texts(tmp_path, suffix, compression):
    path = compress_file(write_texts(tmp_path / f"t.{suffix}", TEXTS), compression)
    assert draw_all(path) == draw_all(TEXTS)
    assert draw_all(path.rename(path.with_name(path.name.upper()))) == draw_all(TEXTS)


@pytest.mark.parametrize(("suffix", "compression"), [("csv", "gz"), ("jsonl", "zst"), ("txt", "zip")])
def test_compression_does_not_change_the_draw_from_a_large_file(tmp_path, suffix, compression):
    path = write_texts(tmp_path / f"t.{suffix}", [f"Row {index} of the set" for index in range(10_500)])
    compressed_path = compress_file(path, compression)
    assert open_samples(compressed_path).draw(500, SEED) == open_samples(path).draw(500, SEED)


@parametrize_compression
def test_truncated_or_uncompressed_content_is_refused(tmp_path, compression):
    path = compress_file(write_texts(tmp_path / "t.csv", TEXTS), compression)
    assert "damaged" in get_error_message(write_file(path, path.read_bytes()[:-30]))
    assert "damaged" in get_error_message(write_file(path, "text\nnot compressed, despite the file's name\n"))


@parametrize_compression
def test_decompression_bomb_is_refused(tmp_path, compression):
    path = write_file(tmp_path / f"t.txt.{compression}", COMPRESSORS[compression](b"\n" * 16 * 2**20))
    assert "limit of 250 times" in get_error_message(path)


def test_decompression_bomb_in_a_workbook_or_a_columnar_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_reader, "MAX_UNCHECKED_ROW_GROUP_BYTES", 2**20)
    table = pa.table({"text": ["a" * 9 * 2**20]})
    pq.write_table(table, tmp_path / "t.parquet", compression="zstd")
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(str(tmp_path / "t.feather"), table.schema, options=options) as writer:
        writer.write_table(table)
    write_file(tmp_path / "t.xlsx", compress_zip(b" " * 9 * 2**20, ["xl/sharedStrings.xml"]))
    for name in ("t.parquet", "t.feather", "t.xlsx"):
        assert "limit of 250 times" in get_error_message(tmp_path / name)


def test_nested_compression_and_zip_files_with_several_members_are_refused(tmp_path):
    path = compress_file(compress_file(write_texts(tmp_path / "t.csv", TEXTS), "gz"), "gz")
    assert "nested archives" in get_error_message(path)
    path = write_file(tmp_path / "t.csv.zip", compress_zip("text\nwords", ["a.csv", "b.csv"]))
    assert "contains 2 files" in get_error_message(path)
