"""Builders of small sample sources, and shortcuts for drawing from them."""

import csv
import io
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook
from PIL import Image

from sslwm.errors import SslwmError
from sslwm.samples.source import open_samples

SEED = b"a seed"
TEXTS = [
    "The café was warm, and quiet.",
    'She said "never again" twice',
    "Rain; then sun | then fog",
    "番号は 42 です",
    *(f"Sentence number {index} of the set" for index in range(8)),
]


def draw_all(source, **options):
    return open_samples(source, **options).draw(1000, SEED)


def get_error_message(source, **options):
    with pytest.raises(SslwmError) as exception_info:
        draw_all(source, **options)
    assert "\n" not in str(exception_info.value)
    return str(exception_info.value)


def make_noise_image(index, size=(12, 9)):
    return Image.frombytes("RGB", size, random.Random(index).randbytes(3 * size[0] * size[1]))


def encode_as(image, format="PNG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, format, **settings)
    return buffer.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def write_table(path, /, **columns):
    """Write `columns` in the table format that the suffix of `path` indicates."""
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), write_file(path, b""), row_group_size=5)
        return path
    if path.suffix in (".arrow", ".feather"):
        table, create_writer = (
            pa.table(columns),
            pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file,
        )
        with create_writer(str(write_file(path, b"")), table.schema) as writer:
            writer.write_table(table, max_chunksize=5)
        return path
    if path.suffix == ".xlsx":
        return write_workbook(path, Data=[list(columns), *rows])
    if path.suffix == ".json":
        return write_file(path, json.dumps([dict(zip(columns, row, strict=True)) for row in rows], indent=1))
    if path.suffix == ".jsonl":
        return write_file(
            path, "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
        )
    return write_file(
        path, format_csv([list(columns), *rows], delimiter="\t" if path.suffix == ".tsv" else ",")
    )


def write_workbook(path, /, **rows_by_sheet):
    workbook = Workbook(write_only=True)
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(write_file(path, b""))
    return path


def write_tar(path, contents_by_name):
    with tarfile.open(write_file(path, b""), "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in contents_by_name.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path
