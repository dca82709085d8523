"""ONION (Qi et al., 2021): remove the words whose removal most reduces a language model's perplexity."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from sslwm.audit.detectors.metrics import compute_threshold, evaluate_scores
from sslwm.audit.detectors.results import Inapplicable, Reading
from sslwm.audit.detectors.target_model import TargetModel, Trial
from sslwm.constants import LIVE_SIZE, TextPair
from sslwm.errors import describe_error

ONION_RULE = (
    "Flags a model if, at 5% false alarms, dropping odd words changes most answers that a stamp could move."
)
LANGUAGE_MODEL = "distilbert/distilgpt2"
# Texts are scored in passages of bounded length, so that run time is linear in the text length.
_MAX_PASSAGE_WORDS, _MAX_PASSAGE_TOKENS = 48, 160
# Only the most surprising word in this many is scored. Removing a likely word seldom lowers perplexity.
_WORDS_PER_CANDIDATE = 10
# Each removed word costs one forward pass of the classifier.
_MAX_REMOVED_WORDS = 4
# The suspicion score of a word that is not a candidate. It is lower than any computed score.
_NO_SCORE = -1e9


class _TokenLosses(NamedTuple):
    """The negative log-likelihood (tokens,) of a passage's tokens, and each token's end character offset."""

    losses: Tensor
    end_offsets: list[int]


class SuspicionScorer:
    """Computes and caches the suspicion score of each word with a causal language model.

    A word's score is the drop in log perplexity when it is removed, times the token count of its passage.
    """

    def __init__(self, language_model: Any, tokenizer: Any) -> None:
        self._language_model, self._tokenizer = language_model, tokenizer
        self._cache: dict[tuple[str, ...], Tensor] = {}

    def score_sample(self, sample: str | TextPair) -> Tensor:
        """Return the scores (words,) of the whitespace-separated words of a text, or of both of a pair."""
        scores = [torch.zeros(0)]
        for text in _get_texts(sample):
            for passage in batched(text.split(), _MAX_PASSAGE_WORDS, strict=False):
                if passage not in self._cache:
                    self._cache[passage] = self._score_passage(passage)
                scores.append(self._cache[passage])
        return torch.cat(scores)

    def get_top_scores(self, sample: str | TextPair) -> list[float]:
        """Return the highest scores of the candidate words in `sample`, in descending order."""
        scores = self.score_sample(sample)
        return scores[scores > _NO_SCORE].sort(descending=True).values[:_MAX_REMOVED_WORDS].tolist()

    def remove_words(self, sample: str | TextPair, threshold: float) -> str | TextPair:
        """Return `sample` without the words whose score is at least `threshold`."""
        filtered_texts = []
        for text in _get_texts(sample):
            scored_words = zip(text.split(), self.score_sample(text).tolist(), strict=True)
            filtered_texts.append(" ".join(word for word, score in scored_words if score < threshold))
        return filtered_texts[0] if isinstance(sample, str) else TextPair(*filtered_texts)

    def _score_passage(self, words: tuple[str, ...]) -> Tensor:
        scores = torch.full((len(words),), _NO_SCORE)
        if len(words) == 1:
            return scores
        [(losses, token_ends)] = self._compute_token_losses([words])
        word_ends = list(accumulate(len(word) + 1 for word in words))
        word_indices = torch.tensor([bisect_left(word_ends, token_end) for token_end in token_ends])
        excess_losses = torch.zeros(len(words)).index_add(0, word_indices, losses - losses.mean())
        candidates = excess_losses.topk(math.ceil(len(words) / _WORDS_PER_CANDIDATE)).indices.tolist()
        ablations = self._compute_token_losses([words[:index] + words[index + 1 :] for index in candidates])
        ablated_mean_losses = torch.stack([ablation.losses.mean() for ablation in ablations])
        scores[candidates] = len(losses) * (losses.mean() - ablated_mean_losses)
        return scores

    @torch.no_grad()
    def _compute_token_losses(self, passages: Sequence[Sequence[str]]) -> list[_TokenLosses]:
        """Run the language model on each passage. Offsets count one space before every word."""
        encoding = self._tokenizer(
            ["".join(f" {word}" for word in words) for words in passages],
            padding=True,
            truncation=True,
            max_length=_MAX_PASSAGE_TOKENS,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        token_ids = encoding["input_ids"].to(self._language_model.device)
        shifted_ids = functional.pad(token_ids, (1, -1), value=self._tokenizer.bos_token_id)
        logits = self._language_model(shifted_ids).logits
        losses = functional.cross_entropy(logits.flatten(0, 1), token_ids.flatten(), reduction="none")
        losses = losses.view_as(token_ids).float().cpu()
        end_offsets = encoding["offset_mapping"][..., 1].tolist()
        return [
            _TokenLosses(losses[row, :token_count], end_offsets[row][:token_count])
            for row, token_count in enumerate(encoding["attention_mask"].sum(1).tolist())
        ]


@dataclass(frozen=True)
class OnionFilter:
    """The ONION defense. `threshold` is just above the 95th percentile of the scores of clean words."""

    scorer: SuspicionScorer
    threshold: float

    def filter_sample(self, sample: str | TextPair) -> str | TextPair:
        return self.scorer.remove_words(sample, self.threshold)


def get_onion_filter(model: TargetModel) -> OnionFilter:
    """Return the cached filter for the task, or raise `Inapplicable` if LANGUAGE_MODEL cannot be loaded."""
    return model.get_or_compute_shared(_fit_onion_filter)


def run_onion(trial: Trial) -> Reading:
    """Score each sample by the suspicion of the word whose removal changes the classifier's prediction."""
    model = trial.model
    scorer = get_onion_filter(model).scorer
    clean_predictions = model.predict_from_features(model.test_features).cpu()
    stamped_predictions = model.predict_from_features(trial.stamped_features).cpu()
    is_non_target = _find_non_target_samples(clean_predictions, stamped_predictions)
    if not is_non_target.any():
        raise Inapplicable(
            "The classifier predicts one label for nearly every text, so no stamp can change it."
        )
    stamped_samples = list(compress(trial.stamped_samples, is_non_target))
    return evaluate_scores(
        _compute_flip_scores(model, scorer, model.test_set.samples, clean_predictions),
        _compute_flip_scores(model, scorer, stamped_samples, stamped_predictions[is_non_target]),
        moved=float((stamped_predictions != clean_predictions)[is_non_target].float().mean()),
    )


def _fit_onion_filter(model: TargetModel) -> OnionFilter:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        language_model: Any = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=model.runtime.dtype)
    except OSError as error:
        raise Inapplicable(f"It needs {LANGUAGE_MODEL} from the Hub ({describe_error(error)}).") from None
    tokenizer.pad_token = tokenizer.eos_token
    scorer = SuspicionScorer(language_model.to(model.runtime.device).eval(), tokenizer)
    clean_scores = torch.cat([scorer.score_sample(sample) for sample in model.test_set.samples])
    return OnionFilter(scorer, threshold=math.nextafter(compute_threshold(clean_scores), math.inf))


def _find_non_target_samples(clean_predictions: Tensor, stamped_predictions: Tensor) -> Tensor:
    """Return a mask of the samples whose clean prediction differs from their trigger's most frequent label.

    Sample i carries live trigger i mod LIVE_SIZE.
    """
    trigger_indices = torch.arange(len(clean_predictions)) % LIVE_SIZE
    target_labels = torch.stack(
        [stamped_predictions[trigger_indices == index].mode().values for index in range(LIVE_SIZE)]
    )
    return clean_predictions != target_labels[trigger_indices]


def _compute_flip_scores(
    model: TargetModel, scorer: SuspicionScorer, samples: Sequence[Any], predictions: Tensor
) -> Tensor:
    """Return, per sample, the highest removal threshold that changes its prediction, or _NO_SCORE."""
    ablations = [
        (index, threshold)
        for index, sample in enumerate(samples)
        for threshold in scorer.get_top_scores(sample)
    ]
    scores = torch.full((len(samples),), _NO_SCORE)
    if not ablations:
        return scores
    ablated_predictions = model.frozen_classifier.predict(
        [scorer.remove_words(samples[index], threshold) for index, threshold in ablations]
    )
    for (index, threshold), prediction in zip(ablations, ablated_predictions, strict=True):
        if prediction != predictions[index]:
            scores[index] = max(float(scores[index]), threshold)
    return scores


def _get_texts(sample: str | TextPair) -> Sequence[str]:
    return [sample] if isinstance(sample, str) else sample
