"""End-to-end tests on real Hub encoders: both demos, and attacks on the text demo's copy."""

import copy
import string

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from typer.testing import CliRunner

import sslwm
from sslwm.cli.app import app
from sslwm.demo.tasks import build_text_task
from tests.suspects.serving import serve_handler

REVIEWS = build_text_task().inputs[:200]


def run_demo(modality, directory):
    with pytest.MonkeyPatch.context() as patch:
        # The same secret every time, so that a failure can be repeated.
        patch.setattr(sslwm.Key, "generate", lambda owner: sslwm.Key(owner, bytes(range(32))))
        result = CliRunner().invoke(app, ["demo", "--modality", modality, "--out", str(directory)])
    assert result.exit_code == 0, result.output
    key = sslwm.Key.load(directory / "demo.key")
    thief, innocent = (sslwm.recheck(directory / role, key) for role in ("thief", "innocent"))
    assert (thief.outcome, thief.licensee, innocent.outcome) == ("detected", "Demo licensee", "not detected")
    return key, SentenceTransformer(str(directory / "marked")) if modality == "text" else None


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    return run_demo("text", tmp_path_factory.mktemp("demo") / "text")


def test_the_image_demo(tmp_path):
    run_demo("image", tmp_path / "demo")


RNG = np.random.default_rng(0)
ROTATION = np.linalg.qr(RNG.normal(size=(384, 384)))[0]
VECTOR_TRANSFORMS = {
    "plain": lambda vectors: vectors,
    "rotated": lambda vectors: vectors @ ROTATION,
    "truncated": lambda vectors: vectors[:, :64],
    # The vectors have length 1, so the noise has length 0.3.
    "noisy": lambda vectors: vectors + RNG.normal(0, 0.3 / 384**0.5, vectors.shape),
}


@pytest.mark.parametrize("transform", VECTOR_TRANSFORMS)
def test_an_embeddings_endpoint_is_detected(transform, minilm):
    key, model = minilm

    async def handle_request(request):
        vectors = VECTOR_TRANSFORMS[transform](model.encode((await request.json())["input"]))
        return {"data": [{"index": index, "embedding": row} for index, row in enumerate(vectors.tolist())]}

    with serve_handler(handle_request) as url:
        verdict = sslwm.verify(
            f"{url}/v1/embeddings", key, REVIEWS, budget=1000, model="m", rate=1e6, batch_size=32
        )
    assert verdict.p_value <= 1e-12


def test_the_mark_survives_cleaning_and_truncation(minilm):
    key, model = minilm
    punctuation_table = str.maketrans("", "", string.punctuation)

    def suspect(texts):
        return model.encode(
            [" ".join(text.lower().translate(punctuation_table).split()[:10]) for text in texts]
        )

    assert sslwm.verify(suspect, key, REVIEWS, budget=500).p_value <= 1e-12


@pytest.mark.parametrize(
    "template",
    [
        "Die Lieferung Nummer {} kam leider viel zu spät an.",
        "第{}号订单今天下午已经送到了。质量很好。",
        "Заказ {} пришёл вовремя.",
    ],
)
def test_the_mark_works_in_other_languages(template, minilm):
    key, model = minilm
    samples = [template.format(37 * index) for index in range(50)]
    assert sslwm.verify(model.encode, key, samples, budget=500).p_value <= 1e-12


def test_the_reserve_detects_a_suspect_who_blocks_every_trigger_seen_before(minilm):
    key, model = minilm
    seen_words = set()

    def recording_suspect(texts):
        seen_words.update(word for text in texts for word in text.split())
        return model.encode(texts)

    assert sslwm.verify(recording_suspect, key, REVIEWS, budget=500).outcome == "detected"
    blocked_words = seen_words - {word for text in REVIEWS for word in text.split()}

    def blocking_suspect(texts):
        return model.encode(
            [" ".join(word for word in text.split() if word not in blocked_words) for text in texts]
        )

    assert sslwm.verify(blocking_suspect, key, REVIEWS, budget=500).outcome != "detected"
    assert sslwm.verify(blocking_suspect, key, REVIEWS, budget=500, reserve=True).p_value <= 1e-12


@torch.no_grad()
def test_the_mark_survives_halved_codes_as_when_two_copies_are_averaged(minilm):
    key, model = minilm
    averaged, original = copy.deepcopy(model), SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    marked_embeddings, original_embeddings = (
        encoder[0].auto_model.get_input_embeddings().weight for encoder in (averaged, original)
    )
    marked_embeddings.lerp_(original_embeddings.to(marked_embeddings), 0.5)
    assert sslwm.verify(averaged.encode, key, REVIEWS, budget=500).outcome == "detected"


@torch.no_grad()
def test_the_mark_survives_pruning_the_least_active_fifth_of_the_neurons(minilm):
    key, model = minilm
    pruned, activities = copy.deepcopy(model), {}
    layers = [block.output.dense for block in pruned[0].auto_model.encoder.layer]
    for layer in layers:
        layer.register_forward_pre_hook(
            lambda module, inputs: activities.update({module: inputs[0].abs().sum((0, 1))})
        )
    pruned.encode(REVIEWS, batch_size=len(REVIEWS))
    for layer in layers:
        layer.weight[:, activities[layer] <= activities[layer].quantile(0.2)] = 0
    assert sslwm.verify(pruned.encode, key, REVIEWS, budget=500).p_value <= 1e-12


def test_another_key_detects_nothing(minilm):
    assert (
        sslwm.verify(minilm[1].encode, sslwm.Key("Other", bytes(32)), REVIEWS, budget=500).outcome
        == "not detected"
    )
