"""Write synthetic sample sources of any size, in each format that the reading benchmarks cover."""

import csv
import json
import random
from io import BytesIO
from itertools import batched, cycle, islice

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sslwm.triggers.text import read_word_list

WORDS_PER_TEXT = 20
IMAGE_SIZE = 16
DISTINCT_IMAGE_COUNT = 2000
ROW_GROUP_SIZE = 250_000


def generate_texts(row_count):
    words, rng = read_word_list(), random.Random(0)
    return (" ".join(rng.choices(words, k=WORDS_PER_TEXT)) for _ in range(row_count))


def generate_jpeg_files(row_count):
    """Return the bytes of `row_count` noise images, which repeat after DISTINCT_IMAGE_COUNT."""
    files = []
    for seed in range(DISTINCT_IMAGE_COUNT):
        buffer, pixels = BytesIO(), random.Random(seed).randbytes(3 * IMAGE_SIZE**2)
        Image.frombytes("RGB", (IMAGE_SIZE, IMAGE_SIZE), pixels).save(buffer, "JPEG")
        files.append(buffer.getvalue())
    return islice(cycle(files), row_count)


def write_image_directory(path, row_count):
    path.mkdir()
    for index, content in enumerate(generate_jpeg_files(row_count)):
        if index < DISTINCT_IMAGE_COUNT:
            (path / f"{index:08}.jpg").write_bytes(content)
        else:
            (path / f"{index:08}.jpg").hardlink_to(path / f"{index % DISTINCT_IMAGE_COUNT:08}.jpg")


def write_parquet_column(path, column_name, data_type, values):
    """Use large row groups and no dictionary encoding, which is the worst case for random access."""
    schema = pa.schema({column_name: data_type})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for row_group in batched(values, ROW_GROUP_SIZE, strict=False):
            writer.write_table(pa.table({column_name: list(row_group)}, schema))


def write_image_parquet(path, row_count):
    data_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    values = ({"bytes": content} for content in generate_jpeg_files(row_count))
    write_parquet_column(path, "image", data_type, values)


def write_text_parquet(path, row_count):
    write_parquet_column(path, "text", pa.string(), generate_texts(row_count))


def write_text_csv(path, row_count):
    with path.open("w", newline="") as file:
        file.write("id,text\n")
        csv.writer(file).writerows(enumerate(generate_texts(row_count)))


def write_text_jsonl(path, row_count):
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in generate_texts(row_count))


def write_text_lines(path, row_count):
    with path.open("w") as file:
        file.writelines(text + "\n" for text in generate_texts(row_count))


# By file name. Each writer takes the path and the row count.
SOURCE_WRITERS = {
    "images": write_image_directory,
    "images.parquet": write_image_parquet,
    "texts.parquet": write_text_parquet,
    "texts.csv": write_text_csv,
    "texts.jsonl": write_text_jsonl,
    "texts.txt": write_text_lines,
}
