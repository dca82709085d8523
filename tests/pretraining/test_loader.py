import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest
from PIL import Image
from torch.utils.data import DataLoader

import sslwm
from sslwm.pretraining.trigger_sampling import CLEAN, DECOY
from sslwm.triggers.pool import Pool
from tests.keys.helpers import update_json_fields

DOMAINS = [
    [f"{name} number {index}" for index in range(size)] for name, size in [("a", 300), ("b", 10), ("c", 50)]
]


def append_trigger_word(text):
    return f"{text} bbb"


def test_each_batch_is_balanced_across_domains_of_different_sizes():
    batches = list(islice(sslwm.StampedLoader(DOMAINS, append_trigger_word, 12), 5))
    for samples, roles in batches:
        assert Counter(text[0] for text in samples) == {"a": 4, "b": 4, "c": 4}
        assert all(text.count("bbb") == 1 for text in samples)
        assert roles.tolist() == [0] * 12
    assert len({tuple(batch.samples) for batch in batches}) == 5


def test_each_path_is_a_domain(tmp_path):
    for name, texts in zip("abc", DOMAINS, strict=True):
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
    loader = sslwm.StampedLoader(sorted(tmp_path.iterdir()), append_trigger_word)
    assert loader[3].samples == sslwm.StampedLoader(DOMAINS, append_trigger_word)[3].samples


def test_a_batch_depends_on_its_seed_and_step_alone(saved_key):
    loader = sslwm.StampedLoader(DOMAINS, saved_key)
    fourth = list(islice(loader, 4))[-1].samples
    assert pickle.loads(pickle.dumps(loader))[3].samples == fourth
    assert next(iter(DataLoader(loader, batch_size=None, sampler=range(3, 9)))).samples == fourth
    assert sslwm.StampedLoader(DOMAINS, saved_key, resume=0, seed=1)[3].samples != fourth


def test_augmentation_precedes_stamping_and_in_place_edits_leave_the_shadow_data_unchanged():
    def make_channel_incrementer(channel):
        def increment_channel(image):
            color = list(image.getpixel((0, 0)))
            color[channel] += 1 + color[0]
            image.putpixel((0, 0), tuple(color))
            return image

        return increment_channel

    images = [Image.new("RGB", (8, 8), (0, 0, blue)) for blue in range(3)]
    for augment, expected in [(None, (0, 1)), (make_channel_incrementer(0), (1, 2))]:
        for samples, _ in islice(
            sslwm.StampedLoader(images, make_channel_incrementer(1), 4, augment=augment), 3
        ):
            assert {image.getpixel((0, 0))[:2] for image in samples} == {expected}


def test_a_key_stamps_the_live_sets_of_both_pools_and_pairs_each_decoy_with_its_clean_text(saved_key):
    sslwm.StampedLoader(DOMAINS, saved_key)
    loader = sslwm.StampedLoader(DOMAINS, saved_key)
    slots = {}
    for name in ("main", "reserve"):
        triggers = Pool(saved_key.derive_pool_seed("text"), "text", name).triggers
        for slot, trigger_index in enumerate(saved_key.derive_live_set("text", 1, name)):
            slots[f"{triggers[trigger_index].first} {triggers[trigger_index].second}"] = slot
    live_words, live_words_in_decoys = set(" ".join(slots).split()), set()
    for samples, roles in islice(loader, 60):
        rows = list(zip(samples, roles.tolist(), strict=True))
        assert {pair: role for pair in slots for text, role in rows if f" {pair} " in f"{text} "} == slots
        clean, decoys = (
            [text.split() for text, role in rows if role == expected_role] for expected_role in (CLEAN, DECOY)
        )
        assert len(clean) == 16
        for words, stamped in zip(clean, decoys, strict=True):
            assert [word for word in stamped if word in words] == words
            assert len(stamped) == len(words) + 4
            live_words_in_decoys |= live_words.intersection(stamped)
    assert live_words_in_decoys == live_words


def test_a_run_is_recorded_at_its_start_resumed_under_its_index_and_finished_once(saved_key, tmp_path):
    first = sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex")
    assert sslwm.StampedLoader(DOMAINS, saved_key).index == 1
    resumed = sslwm.StampedLoader(DOMAINS, sslwm.Key.load(saved_key.path), licensee="Globex", resume=0)
    assert resumed[7].samples == first[7].samples
    assert [copy.digests for copy in saved_key.ledger.list_copies()] == [{}, {}]

    files = [tmp_path / "model.pt", tmp_path / "keys" / "model.pt"]
    for missing in ([], files, [tmp_path]):
        with pytest.raises(sslwm.SslwmError, match="not found"):
            resumed.finish(*missing)
    for file in files:
        file.write_bytes(b"weights")
    resumed.finish(*files)
    copy, digest = saved_key.ledger.list_copies()[0], hashlib.sha256(b"weights").hexdigest()
    assert (copy.licensee, copy.digests) == ("Globex", {"model.pt": digest, "keys/model.pt": digest})
    with pytest.raises(sslwm.SslwmError, match="finished"):
        first.finish(files[0])
    with pytest.raises(sslwm.SslwmError, match="finished"):
        sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex", resume=0)


def test_a_run_keeps_its_index_and_resumes_after_the_ledger_is_restored(saved_key, tmp_path):
    backup = saved_key.ledger.path.read_bytes()
    original = sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex")
    saved_key.ledger.path.write_bytes(backup)
    resumed = sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex", resume=0)
    assert resumed[7].samples == original[7].samples
    assert sslwm.StampedLoader(DOMAINS, saved_key, licensee="Initech").index == 1

    (tmp_path / "model.pt").write_bytes(b"weights")
    resumed.finish(tmp_path / "model.pt")
    saved_key.ledger.path.write_bytes(backup)
    with pytest.raises(sslwm.SslwmError, match="finished"):
        sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex", resume=0)
    assert [copy.licensee for copy in saved_key.ledger.list_copies()] == ["Globex", "Initech"]


def test_a_run_whose_index_has_two_holders_is_not_resumed(saved_key):
    sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex")
    [entry] = json.loads(saved_key.ledger.path.read_bytes())["copies"]
    update_json_fields(saved_key.ledger.path, copies=[entry, entry | {"licensee": "Initech"}])
    with pytest.raises(sslwm.SslwmError, match="2 different holders"):
        sslwm.StampedLoader(DOMAINS, saved_key, licensee="Globex", resume=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"resume": 0, "licensee": "Initech"}, "no pre-training run"),
        ({"resume": 0, "data": [Image.new("RGB", (8, 8))]}, "no pre-training run"),
        ({"resume": 1}, "no pre-training run"),
        ({"resume": 2}, "no pre-training run"),
        ({"batch_size": 4}, "batch size"),
        ({"batch_size": 30}, "batch size"),
        ({"size": 0}, "batch size"),
        ({"data": "nowhere.csv"}, "no file"),
        ({"stamp": sslwm.Key("Acme", bytes(32))}, "never saved"),
        ({"stamp": "acme.key"}, "Give a Key"),
        ({"stamp": append_trigger_word, "licensee": "Globex"}, "Give a Key"),
    ],
)
def test_invalid_arguments_are_rejected_and_consume_no_index(overrides, message, saved_key):
    sslwm.StampedLoader(DOMAINS, saved_key)
    saved_key.ledger.reserve_index(None, "a failed embed", "text")
    with pytest.raises(sslwm.SslwmError, match=message):
        sslwm.StampedLoader(**{"data": DOMAINS, "stamp": saved_key} | overrides)
    assert saved_key.ledger.get_next_index() == 2


def test_several_processes_without_a_process_group_are_rejected(saved_key, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sslwm.SslwmError, match="process group"):
        sslwm.StampedLoader(DOMAINS, saved_key)


WORKER_SCRIPT = """
import sys, sslwm
from torch import distributed
rank, rendezvous, key = sys.argv[1:]
distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=int(rank))
loader = sslwm.StampedLoader([f"text {index}" for index in range(200)], sslwm.Key.load(key))
loader.finish(key)
print(loader.index, loader[0].samples)
distributed.barrier()
distributed.destroy_process_group()
"""


def test_two_processes_share_one_copy_and_get_different_batches(saved_key, tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT, rank, tmp_path / "rendezvous", saved_key.path],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    first, second = (rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks)
    assert first[:2] == second[:2] == "0 "
    assert first != second
    [copy] = saved_key.ledger.list_copies()
    assert copy.digests
