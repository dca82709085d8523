"""The audit loads the right tower of a two-tower model."""

import pytest
import transformers as hf

from sslwm.audit.inputs import AuditConfig, load_inputs
from sslwm.errors import SslwmError
from sslwm.files import hash_file
from tests.audit import image_task, text_task
from tests.cases.simulated import KEY, save_key
from tests.encoders import tiny_models


@pytest.fixture(scope="module")
def two_tower_model(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("siglip"), tiny_models.build_tokenizer()
    config = hf.SiglipConfig(
        text_config=text_task.MODEL_CONFIG | {"vocab_size": len(tokenizer)},
        vision_config=text_task.MODEL_CONFIG | {"image_size": tiny_models.SIZE},
    )
    for component in (hf.SiglipModel(config), tokenizer, tiny_models.build_processor()):
        component.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(("modality", "task_module"), [("text", text_task), ("image", image_task)])
def test_the_task_selects_the_tower_of_an_unrecorded_copy(two_tower_model, tmp_path, modality, task_module):
    task_directory = task_module.write_task(tmp_path / "task", 10)
    config = AuditConfig(two_tower_model, task_directory, tmp_path / "out", student=two_tower_model)
    inputs = load_inputs(config, KEY)
    assert inputs.copy.encoder.modality == inputs.references["student"].encoder.modality == modality
    assert inputs.model_options.modality == modality


def test_a_task_for_the_unmarked_tower_is_rejected(two_tower_model, tmp_path):
    key, digests = save_key(tmp_path), {"weights": hash_file(two_tower_model / "model.safetensors").hex()}
    key.ledger.finish_copy(key.ledger.reserve_index("Globex", "siglip", "text"), digests)
    config = AuditConfig(two_tower_model, image_task.write_task(tmp_path / "task", 10), tmp_path / "out")
    with pytest.raises(SslwmError, match="reads text, but the task's inputs are image"):
        load_inputs(config, key)
