import csv
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sslwm.errors import SslwmError
from sslwm.samples.source import Samples, open_samples, open_sources
from tests.samples.helpers import SEED, TEXTS, encode_as, make_noise_image, write_file


def test_a_scan_keeps_order_and_duplicates_and_records_unreadable_rows():
    scan = open_samples(["b", "", " a ", "\ud800", "b"]).scan(None, SEED)
    assert list(scan.samples) == [("item 0", "b"), ("item 2", "a"), ("item 4", "b")]
    assert (scan.selected_row_count, scan.total_row_count) == (5, 5)
    assert (scan.skip_log.count, scan.skip_log.causes) == (1, {"item 3": "half of a Unicode surrogate pair"})


@pytest.mark.parametrize("max_rows", [None, 7, 1000])
def test_names_locate_the_rows_of_concatenated_sources(tmp_path, max_rows):
    paths = [tmp_path / name for name in ("a.txt", "b.csv", "c.parquet")]
    paths[0].write_text("\n\n".join(TEXTS), encoding="utf-8")
    with paths[1].open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TEXTS)])
    pq.write_table(pa.table({"text": TEXTS}), paths[2], row_group_size=5)
    expected = {}
    for index, text in enumerate(TEXTS):
        names = [
            f"{paths[0]} line {2 * index + 1}",
            f"{paths[1]} line {index + 2}",
            f"{paths[2]} row {index}",
        ]
        expected |= dict.fromkeys([*names, f"list 3 item {index}"], text)
    scan = Samples.concatenate(open_sources([*paths, TEXTS])).scan(max_rows, SEED)
    samples = dict(scan.samples)
    assert samples.items() <= expected.items()
    assert len(samples) == scan.selected_row_count == (7 if max_rows == 7 else len(expected))
    assert scan.total_row_count == len(expected)


def test_a_limited_scan_is_uniform_over_the_rows():
    samples = Samples.concatenate(open_sources([TEXTS[:2], TEXTS[2:]]))
    counts = Counter(text for seed in range(1000) for _, text in samples.scan(3, b"%d" % seed).samples)
    # Each count is binomial, with mean 250 and standard deviation 14.
    assert set(counts) == set(TEXTS)
    assert all(abs(count - 250) < 70 for count in counts.values())


def test_images_are_decoded_on_demand_at_full_size(tmp_path):
    image = make_noise_image(0, size=(2500, 500))
    for name in ("a.png", "b.png"):
        write_file(tmp_path / name, encode_as(image, compress_level=0))
    scan = open_samples(tmp_path).scan(None, SEED)
    assert next(scan.samples) == (str(tmp_path / "a.png"), image)
    write_file(tmp_path / "b.png", b"junk")
    assert (list(scan.samples), list(scan.skip_log.causes)) == ([], [str(tmp_path / "b.png")])


def test_a_scan_without_a_readable_row_is_an_error():
    with pytest.raises(SslwmError, match=r"no samples in the list: skipped 'item 0' \(not a JPEG"):
        list(open_samples([b"junk"]).scan(None, SEED).samples)


def test_a_wrongly_encoded_document_is_refused_before_the_first_sample(tmp_path):
    for index in range(40):
        write_file(tmp_path / f"{index:02}.txt", "café".encode("cp1252" if index == 39 else "utf-8"))
    samples = open_samples(tmp_path)
    with pytest.raises(SslwmError, match=r"39\.txt is not UTF-8"):
        samples.scan(None, SEED)
