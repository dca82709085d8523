"""A simulated thief, who builds classifiers on a model directory.

Loading, preprocessing and training use only third-party libraries, on purpose: the benchmarks must not
depend on the assumptions of sslwm's own loaders and trainers.
"""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from tasks import Task
from torch import nn
from torchvision import transforms

BATCH_SIZE = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_IMAGE_SIZE = 224
CENTER_CROP_FRACTION = 0.875
JPEG_QUALITY = 75
MAX_TOKENS = 256


def compress_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return Image.open(buffer)


def enable_mixed_precision() -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled on a CPU without native bfloat16."""
    has_bf16 = DEVICE == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast(DEVICE, torch.bfloat16, enabled=has_bf16)


def batch_by_length(samples: list) -> tuple[torch.Tensor, ...]:
    """Return batches of sample indices. Texts are sorted by length, to minimize padding."""
    lengths = torch.tensor([len(sample) if isinstance(sample, str) else 0 for sample in samples])
    return lengths.argsort(stable=True).split(BATCH_SIZE)


class Backbone(nn.Module):
    """Maps a list of texts or images to features (samples, feature_dim).

    A text model has a `tokenizer`. An image model has a `transform`, which follows JPEG compression.
    """

    def __init__(self, model: Any, *, tokenizer: Any = None, transform: Any = None) -> None:
        super().__init__()
        self.model, self.tokenizer, self.transform = model, tokenizer, transform

    def forward(self, samples: list) -> torch.Tensor:
        if self.tokenizer:
            encoding = self.tokenizer(
                samples,
                padding=True,
                pad_to_multiple_of=8,
                truncation=True,
                max_length=MAX_TOKENS,
                return_tensors="pt",
            ).to(DEVICE)
            mask = encoding["attention_mask"][..., None]
            return (self.model(**encoding)[0] * mask).sum(1) / mask.sum(1)
        pixels = torch.stack([self.transform(compress_jpeg(image)) for image in samples]).to(DEVICE)
        output = self.model(pixels.contiguous(memory_format=torch.channels_last))
        if isinstance(output, torch.Tensor):
            return output
        # The class token and the mean patch token, as in transformers' DINOv2 classifier.
        return torch.cat([output[0][:, 0], output[0][:, 1:].mean(1)], dim=1)

    @torch.no_grad()
    def extract_features(self, samples: list) -> np.ndarray:
        """Return the features of any number of samples, in input order."""
        batches = batch_by_length(samples)
        with enable_mixed_precision():
            features = torch.cat(
                [self([samples[index] for index in batch]).float().cpu() for batch in batches]
            )
        return features[torch.cat(batches).argsort()].numpy()


def load_backbone(directory: Path, image_size: int = DEFAULT_IMAGE_SIZE) -> Backbone:
    """Load an open_clip, timm or transformers model directory, in eval mode on DEVICE."""
    mean, std = IMAGENET_MEAN, IMAGENET_STD
    if (directory / "open_clip_config.json").exists():
        import open_clip

        model = open_clip.create_model(f"local-dir:{directory}").visual
        mean, std = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    elif "architecture" in json.loads((directory / "config.json").read_text()):
        import timm

        model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
    else:
        import transformers

        model = transformers.AutoModel.from_pretrained(directory)
        if model.main_input_name == "input_ids":
            tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
            return Backbone(model, tokenizer=tokenizer).to(DEVICE).eval()
    transform = transforms.Compose(
        [
            transforms.Resize(int(image_size / CENTER_CROP_FRACTION)),
            transforms.CenterCrop(image_size),
            transforms.ToTensor(),
            transforms.Normalize(mean, std),
        ]
    )
    return Backbone(model, transform=transform).to(DEVICE).eval()


@dataclass(frozen=True)
class LinearProbe:
    """A logistic regression on a frozen backbone.

    `task_features` covers the training and then the test samples. `accuracy` is the test accuracy in percent.
    """

    backbone: Backbone
    head: Pipeline
    task_features: np.ndarray
    accuracy: float

    def predict(self, samples: list) -> np.ndarray:
        return self.head.predict(self.backbone.extract_features(samples))


@dataclass(frozen=True)
class FineTunedClassifier:
    backbone: Backbone
    head: nn.Linear

    def predict(self, samples: list) -> np.ndarray:
        features = torch.from_numpy(self.backbone.extract_features(samples)).to(DEVICE)
        return self.head(features).argmax(1).cpu().numpy()


def compute_accuracy_percent(predictions: np.ndarray, labels: np.ndarray) -> float:
    return round(100 * float((predictions == labels).mean()), 2)


def fit_logistic_head(features: np.ndarray, labels: np.ndarray) -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000)).fit(features, labels)


def train_linear_probe(backbone: Backbone, task: Task) -> LinearProbe:
    features = backbone.extract_features(task.train_samples + task.test_samples)
    train_features, test_features = np.split(features, [len(task.train_samples)])
    head = fit_logistic_head(train_features, task.train_labels)
    accuracy = compute_accuracy_percent(head.predict(test_features), task.test_labels)
    return LinearProbe(backbone, head, features, accuracy)


def fine_tune_classifier(
    backbone: Backbone, task: Task, learning_rate: float, epochs: int
) -> FineTunedClassifier:
    """Train all layers in place with AdamW at a constant rate, with BatchNorm and dropout in train mode."""
    samples, labels = task.train_samples, torch.from_numpy(task.train_labels).to(DEVICE)
    head = nn.Linear(backbone.extract_features(samples[:2]).shape[1], int(labels.max()) + 1).to(DEVICE)
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], learning_rate, fused=True)
    # The fused attention kernel's backward pass is several times slower on a CPU.
    if hasattr(backbone.model, "set_attn_implementation"):
        backbone.model.set_attn_implementation("eager")
    backbone.to(memory_format=torch.channels_last).train()
    for _ in range(epochs):
        batches = (
            batch_by_length(samples) if backbone.tokenizer else torch.randperm(len(samples)).split(BATCH_SIZE)
        )
        for batch_index in torch.randperm(len(batches)):
            indices = batches[batch_index]
            with enable_mixed_precision():
                logits = head(backbone([samples[index] for index in indices]))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.float(), labels[indices]).backward()
            optimizer.step()
    return FineTunedClassifier(backbone.eval(), head)
