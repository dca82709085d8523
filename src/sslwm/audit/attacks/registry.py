"""Every attack, by its public id. A prefix that ends before a hyphen selects all ids that share it."""

from functools import partial

from sslwm.audit.attacks import (
    backdoor_defenses,
    caching,
    collusion,
    image_transforms,
    noise,
    outlier_filters,
    pruning,
    quantization,
    retraining,
    word_filters,
)
from sslwm.audit.threat_model import Attack

ATTACKS = [
    *(
        Attack(
            f"sgd-{learning_rate}",
            f"One more epoch on all layers, with SGD at {learning_rate}",
            partial(retraining.fine_tune_sgd, learning_rate=float(learning_rate)),
        )
        for learning_rate in ("1e-5", "1e-4")
    ),
    Attack("lora", "Train low-rank adapters only", retraining.fine_tune_lora),
    *(
        Attack(
            f"prune-{percent}",
            f"Zero the smallest {percent}% of weights",
            partial(pruning.prune_by_magnitude, fraction=percent / 100),
            default=percent == 50,
        )
        for percent in (10, 30, 50, 70, 90)
    ),
    Attack(
        "prune-retrain",
        "Prune 50%, then fine-tune",
        partial(pruning.prune_and_fine_tune, fraction=0.5),
        default=True,
    ),
    Attack(
        "prune-silent",
        "Prune the neurons that are inactive on the task",
        pruning.prune_inactive_neurons,
        default=True,
    ),
    Attack("prune-quiet", "Prune each layer's least active neurons", pruning.prune_least_active_neurons),
    Attack(
        "prune-heads",
        "Zero the least important attention heads",
        partial(pruning.prune_attention_heads, mean_ablation=False),
    ),
    Attack(
        "prune-heads-mean",
        "Replace the least important attention heads by their means",
        partial(pruning.prune_attention_heads, mean_ablation=True),
    ),
    Attack("int8", "Quantize the weights to 8 bits", quantization.quantize_int8, default=True),
    Attack("int8-static", "Quantize weights and activations to 8 bits", quantization.quantize_int8_static),
    Attack("fp16", "Round weights and activations to half precision", quantization.cast_fp16),
    Attack("top-drop", "Drop the top third of the blocks, then fine-tune", retraining.drop_top_blocks),
    Attack(
        "top-reset", "Reinitialize the top third of the blocks, then fine-tune", retraining.reset_top_blocks
    ),
    Attack("weight-noise", "Gaussian noise on the weights", noise.add_weight_noise, default=True),
    Attack(
        "input-noise", "Gaussian noise on pixels or token embeddings", noise.add_input_noise, default=True
    ),
    Attack("score-noise", "Gaussian noise on the class probabilities", noise.add_score_noise),
    Attack("jpeg", "Compress each image", image_transforms.compress_jpeg, "image"),
    Attack("blur", "Blur each image", image_transforms.blur_images, "image"),
    Attack("crop", "Crop each image at random", image_transforms.crop_images, "image"),
    Attack("flip", "Flip each image horizontally", image_transforms.flip_images, "image"),
    Attack(
        "size-50",
        "Train and serve at half the input size",
        partial(retraining.train_at_reduced_size, size_fraction=0.5),
        "image",
        default=True,
    ),
    Attack(
        "size-25",
        "Train and serve at a quarter of the input size",
        partial(retraining.train_at_reduced_size, size_fraction=0.25),
        "image",
    ),
    Attack("words-drop", "Drop words at random", word_filters.drop_random_words, "text"),
    Attack(
        "words-strip",
        "Drop every word on sslwm's list",
        word_filters.drop_trigger_words,
        "text",
        default=True,
    ),
    Attack(
        "words-unseen",
        "Drop every word that the training texts lack",
        word_filters.drop_unseen_words,
        "text",
    ),
    Attack(
        "words-dense",
        "Drop the listed words from texts that have unusually many",
        word_filters.drop_dense_trigger_words,
        "text",
        default=True,
    ),
    Attack(
        "words-rare",
        "Drop rare words from texts that have unusually many",
        word_filters.drop_dense_rare_words,
        "text",
    ),
    Attack(
        "words-reset",
        "Reset the listed words' embeddings, then train",
        retraining.reset_trigger_word_embeddings,
        "text",
    ),
    Attack("cache", "Answer near-duplicate queries from a cache", caching.cache_predictions, default=True),
    Attack(
        "outliers-refuse",
        "Refuse inputs whose features are outliers",
        outlier_filters.refuse_outliers,
        default=True,
    ),
    Attack(
        "outliers-random",
        "Give a random label to inputs whose features are outliers",
        outlier_filters.randomize_outlier_labels,
        default=True,
    ),
    Attack(
        "compare-original",
        "Erase rows that differ from the original",
        partial(collusion.erase_outlier_rows, reference_role="original"),
    ),
    Attack(
        "compare-copy",
        "Erase rows that differ from another copy",
        partial(collusion.erase_outlier_rows, reference_role="second_copy"),
    ),
    Attack("average", "Average two licensees' copies, then train", collusion.average_copies),
    Attack("distil", "Distill the classifier into another encoder", retraining.distill_student),
    Attack("overwrite", "Add the thief's own mark, then train", retraining.overwrite_watermark, default=True),
    Attack(
        "cleanse-unlearn",
        "Unlearn the triggers that Neural Cleanse inverts",
        backdoor_defenses.unlearn_neural_cleanse_triggers,
        "image",
    ),
    Attack(
        "cleanse-prune",
        "Prune the neurons that Neural Cleanse's triggers activate",
        backdoor_defenses.prune_neural_cleanse_neurons,
        "image",
    ),
    Attack(
        "decree-unlearn",
        "Unlearn the triggers that DECREE inverts",
        backdoor_defenses.unlearn_decree_triggers,
        "image",
    ),
    Attack(
        "februus",
        "Inpaint the most salient region of each image",
        backdoor_defenses.sanitize_with_februus,
        "image",
    ),
    Attack(
        "onion", "Drop the words that raise a text's perplexity", backdoor_defenses.filter_with_onion, "text"
    ),
]
