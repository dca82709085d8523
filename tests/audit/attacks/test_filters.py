"""The attacks that filter suspicious inputs leave clean inputs alone and catch stamped ones."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from sslwm.audit.attacks.word_filters import DensityTest, split_words
from sslwm.audit.detectors.config import DetectorConfig
from sslwm.audit.task import Task
from sslwm.audit.threat_model import MAX_ACCURACY_DROP, REFUSAL_LABEL, Thief
from sslwm.constants import TextPair
from sslwm.training.downstream import compute_accuracy
from sslwm.triggers.pool import Pool
from sslwm.triggers.text import read_word_list
from tests.audit import image_task
from tests.audit.attacks.thieves import ATTACK_FUNCTIONS
from tests.audit.detectors.target_models import run_defense, train_control

POOL = Pool(b"seed", "text")


def make_texts(text_count, seed):
    """Return texts of 30 words, of which 2% are on the trigger word list and 3% occur only once."""
    rng, listed_words = random.Random(seed), read_word_list()

    def draw_word():
        candidates = (f"w{rng.randrange(100)}", rng.choice(listed_words), f"name{rng.getrandbits(64)}")
        return rng.choices(candidates, (95, 2, 3))[0]

    return [" ".join(draw_word() for _ in range(30)) for _ in range(text_count)]


def build_text_filter(name, monkeypatch):
    """Return the attack's map from texts to filtered texts, at a false positive rate of 5%."""
    monkeypatch.setattr(Thief, "search_strength", lambda _, strengths, build_service: build_service(0.05))
    task = Task(make_texts(400, 0), torch.zeros(400), make_texts(10, 1), torch.zeros(10))
    thief = Thief(SimpleNamespace(predict=list), None, task, None, None, None)
    return ATTACK_FUNCTIONS[name](thief).predict


@pytest.mark.parametrize("name", ["words-dense", "words-rare"])
def test_a_density_filter_changes_few_clean_texts(name, monkeypatch):
    texts = make_texts(400, 2)
    filtered_texts = build_text_filter(name, monkeypatch)(texts)
    assert sum(map(str.__ne__, texts, filtered_texts, strict=True)) < 0.1 * len(texts)


@pytest.mark.parametrize("name", ["words-dense", "words-rare"])
def test_a_density_filter_strips_stamps_from_texts_and_pairs(name, monkeypatch):
    texts, filter_texts = make_texts(64, 2), build_text_filter(name, monkeypatch)
    samples = [*texts[:32], *(TextPair(text, "w1 w2") for text in texts[32:])]
    stamped = [POOL.stamp(sample, index, index) for index, sample in enumerate(samples)]
    inserted_count = remaining_count = 0
    for clean, sent, received in zip(samples, stamped, filter_texts(stamped), strict=True):
        clean_words = Counter(split_words(clean))
        inserted_count += (Counter(split_words(sent)) - clean_words).total()
        remaining_count += (Counter(split_words(received)) - clean_words).total()
        assert type(received) is type(clean)
    assert remaining_count < 0.05 * inserted_count


def test_a_dense_passage_has_the_same_score_inside_a_long_text():
    density_test, passage = DensityTest(0.02), [True, False, False] * 6
    texts = (passage, [False] * 500 + passage + [False] * 500, ([True] + [False] * 99) * 6)
    score, surrounded_score, sparse_score = (density_test.compute_prefix_scores(text)[-1] for text in texts)
    assert surrounded_score == score > 4 * sparse_score


def test_a_short_text_is_compared_with_training_texts_of_its_own_length(monkeypatch):
    # A listed word starts 2% of the training texts, but occurs somewhere in almost half of them.
    listed_word, filter_texts = read_word_list()[0], build_text_filter("words-dense", monkeypatch)
    long_text = " ".join([listed_word, *["w1"] * 29])
    assert filter_texts([listed_word, long_text]) == ["", long_text]


def test_scripts_without_spaces_are_split_into_characters():
    assert split_words("我喜欢 Oak-tree猫") == ["我", "喜", "欢", "oak", "tree", "猫"]


@pytest.fixture(scope="module")
def image_model():
    torch.manual_seed(0)
    return train_control(image_task.make_encoder(), image_task.make_task(), DetectorConfig())


@pytest.mark.parametrize(
    ("name", "expected"),
    [("outliers-refuse", {REFUSAL_LABEL}), ("outliers-random", set(range(image_task.CLASS_COUNT)))],
)
def test_an_outlier_filter_withholds_only_an_outlier_s_prediction(image_model, name, expected):
    service, task = run_defense(name, image_model), image_model.task
    outlier = task.test[0].point(lambda intensity: 255 * (intensity % 2))
    assert set(service.predict([outlier] * 100)) == expected
    baseline_accuracy, accuracy = (
        compute_accuracy(predictions, task.test_labels)
        for predictions in (image_model.classifier.predict(task.test), service.predict_test_split(task))
    )
    assert baseline_accuracy - accuracy < MAX_ACCURACY_DROP
