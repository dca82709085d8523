import json
import os
import shlex
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import sslwm
from sslwm.cases.reader import open_case_directory
from sslwm.cases.verdict import compute_verdict
from sslwm.constants import POOL_SIZE
from sslwm.lineup.ranking import Ranking
from sslwm.samples.synthetic import SAMPLE_PICKER
from sslwm.scanning import scan as scan_module
from sslwm.scanning.index import ModelEntry, ScanIndex, ScanOptions, open_index
from tests.cases.workspace import workspace_fixture  # noqa: F401
from tests.encoders import tiny_models
from tests.encoders.helpers import update_json
from tests.suspects.mock_hub import hub_fixture  # noqa: F401
from tests.suspects.test_onnx_model import save_graph, save_tokenizer

pytestmark = pytest.mark.usefixtures("hub")

RELEASE = Path(__file__).parents[1] / "fixtures" / "0.3.0"
BUDGET = 400
# Too few queries for a detection, for tests that need only a finished case.
SHORT_BUDGET = 20
OPTIONS = ScanOptions(commitment="", budget=BUDGET, samples=None)


@pytest.fixture
def key(tmp_path, monkeypatch):
    """The key of the released copies, in a working directory that has the text copy as `copy`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASE / "text-copy", "copy")
    Path("keys").mkdir()
    for name in ("acme.key", "acme.key.ledger.json"):
        shutil.copy(RELEASE / name, "keys")
    return sslwm.Key.load("keys/acme.key")


def save_export(name, operator="Neg"):
    """Save an unmarked text model that is quick to test."""
    Path(name).mkdir(exist_ok=True)
    save_tokenizer(Path(name), {"?": 0, "the": 1, "a": 2})
    save_graph(
        Path(name, "model.onnx"),
        f"(int64[N, 16] input_ids) => (int64[N, 16] values) {{ values = {operator} (input_ids) }}",
    )
    return name


def scan_models(models, key, budget=SHORT_BUDGET, **options):
    return sslwm.scan(models, key, "scan", budget=budget, **options)


def read_options(result):
    return open_case_directory(result.case).read_settings().choices


def test_a_scan_names_the_derived_models_and_each_case_rechecks_to_its_row(key):
    transformers.AutoModelForSequenceClassification.from_pretrained("copy").save_pretrained("classifier")
    transformers.AutoTokenizer.from_pretrained("copy").save_pretrained("classifier")
    shutil.copytree("copy", "broken")
    Path("broken/model.safetensors").write_bytes(b"truncated")
    tiny_models.save_model("bert", Path())

    result = scan_models(
        ["broken", "classifier", "source", RELEASE / "image-copy", "globex/absent"], key, BUDGET
    )
    assert [(model.outcome, model.verdict and model.verdict.licensee) for model in result.models] == [
        *(("failed", None), ("detected", "Beta"), ("not detected", None), ("detected", "Gamma")),
        ("failed", None),
    ]
    assert "Cannot load the model" in result.models[0].error
    for model in result.models[1:4]:
        assert sslwm.recheck(model.case, key) == model.verdict
        assert (read_options(model).bonferroni_factor, read_options(model).picked_by) == (8, SAMPLE_PICKER)
    assert read_options(result.models[1]).suspect["output"] == "encoder"
    assert json.loads(Path("scan/results.json").read_bytes()) == result.model_dump(mode="json")


def test_a_resumed_scan_keeps_its_verdicts_and_charges_for_further_models(key, monkeypatch):
    first = scan_models("copy", key)
    opened_names, open_suspect = [], scan_module.open_local_suspect

    def record_opening(name, *arguments, **keywords):
        opened_names.append(Path(name).name)
        return open_suspect(name, *arguments, **keywords)

    monkeypatch.setattr(scan_module, "open_local_suspect", record_opening)
    second = scan_models([save_export("a"), "copy", save_export("b")], key)
    assert (opened_names, second.models[0]) == (["a", "b"], first.models[0])
    assert [read_options(model).bonferroni_factor for model in second.models] == [2, 12, 12]
    assert scan_models("b", key) == second


def test_all_names_of_one_model_share_one_case(key, hub):
    commit = hub.publish_directory("globex/model", Path(save_export("a")))
    Path("link").symlink_to("a")
    hub_names = ["globex/model", "Globex/Model@main", f"hf://globex/model@{commit}"]
    result = scan_models(["a", "./a/", "link", Path("a").absolute(), *hub_names], key)
    assert [model.model for model in result.models] == ["a", f"globex/model@{commit}"]
    assert [read_options(model).bonferroni_factor for model in result.models] == [4, 4]


def test_changed_files_and_new_commits_are_tested_again(key, hub):
    first_commit = hub.publish_directory("globex/model", Path(save_export("a")))
    scan_models(["a", "globex/model"], key)
    second_commit = hub.publish_directory("globex/model", Path(save_export("a", operator="Abs")))
    assert [(model.model, model.is_outdated) for model in scan_models(["a", "globex/model"], key).models] == [
        *(("a", True), (f"globex/model@{first_commit}", False)),
        *(("a", False), (f"globex/model@{second_commit}", False)),
    ]


def test_an_interrupted_model_continues_after_the_others(key, monkeypatch):
    names, tested_names = [save_export("a"), save_export("b")], []

    def interrupt_sealing(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr("sslwm.cases.verify.seal_case", interrupt_sealing)
        with pytest.raises(KeyboardInterrupt):
            scan_models(names, key)
    transcript = Path("scan/cases/0001-a/transcript.jsonl").read_bytes()
    result = scan_models(names, key, progress=lambda *arguments: tested_names.append(arguments))
    assert tested_names == [("b", 1, 2), ("a", 2, 2)]
    assert (result.models[0].case / "transcript.jsonl").read_bytes() == transcript
    assert [read_options(model).bonferroni_factor for model in result.models] == [4, 4]


def test_an_altered_detection_is_not_repeated(key):
    [model] = scan_models("copy", key, BUDGET).models
    manifest = model.case / "verdict.json"
    manifest.write_text(manifest.read_text().replace('"index": 0', '"index": 1'))
    [model] = scan_models("copy", key, BUDGET).models
    assert (model.outcome, "altered or damaged" in model.error) == ("failed", True)


def test_samples_go_to_the_models_of_their_modality(key):
    result = scan_models([save_export("a"), RELEASE / "image-copy"], key, samples=tiny_models.make_texts(60))
    assert [read_options(model).picked_by for model in result.models] == [None, SAMPLE_PICKER]


def test_a_scan_is_continued_only_with_its_own_options_and_by_one_process(key):
    scan_models("./absent", key, BUDGET)
    for options, message in [
        ({"key": sslwm.Key.generate("Initech")}, "another key"),
        ({"budget": 2 * BUDGET}, f"--budget {BUDGET}"),
        ({"samples": tiny_models.make_texts(10)}, "no --samples"),
        ({"out": "copy"}, "is not a scan"),
        ({"models": []}, "takes 1 to 10,000 models"),
    ]:
        with pytest.raises(sslwm.SslwmError, match=message):
            sslwm.scan(**{"models": "copy", "key": key, "out": "scan", "budget": BUDGET} | options)
    with open_index(Path("locked"), OPTIONS), pytest.raises(sslwm.SslwmError, match="Another process"):
        sslwm.scan("copy", key, "locked")


class FileCreatingPickle:
    def __reduce__(self):
        return open, ("executed", "w")


def test_no_name_config_or_pickle_runs_code(key, monkeypatch):
    shutil.copytree("copy", "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": FileCreatingPickle()}, "pickled/pytorch_model.bin")
    monkeypatch.syspath_prepend(".")
    for path in ("upload_code.py", "copy/upload_code.py"):
        Path(path).write_text("open('executed', 'w')")
    update_json(Path("copy/config.json"), model_type="custom", auto_map={"AutoModel": "upload_code.Model"})
    result = scan_models(
        ["upload_code:predict", "upload_code.py:predict", "upload_code.py", "copy", "pickled"], key
    )
    assert [model.outcome for model in result.models] == ["failed"] * 5
    assert not Path("executed").exists()


def test_the_command_prints_one_table_in_which_names_stay_text(workspace, key):
    name = save_export("[red]a\x1b[2J\ndetected")
    Path("models.txt").write_text("copy\n./absent\n")
    arguments = f"{shlex.quote(name)} --list models.txt --key keys/acme.key --out scan --budget {BUDGET}"
    status, output, errors = workspace.run(f"scan {arguments}")
    lines = output.splitlines()
    assert (status, all(line.isprintable() for line in lines + errors.splitlines())) == (0, True)
    assert lines[1].split()[::2] == ["detected", "Beta", str(Path("scan/cases/0002-copy"))]
    assert sum(line.startswith("detected") for line in lines) == 1
    assert r"[red]a\x1b[2J\ndetected" in output

    _, output, _ = workspace.run(f"scan {arguments} --json")
    [verdict] = (model["verdict"] for model in json.loads(output)["models"] if model["outcome"] == "detected")
    assert verdict["p_value"] <= float(lines[1].split()[1]) < 1.1 * verdict["p_value"]


@pytest.mark.parametrize(
    ("models", "expected_status"), [("source", 3), ("source ./absent", 4), ("./absent", 1), ("", 2)]
)
def test_the_exit_status_clears_only_a_complete_scan(models, expected_status, workspace, key):
    tiny_models.save_model("bert", Path())
    assert (
        workspace.run(f"scan {models} --key keys/acme.key --out scan --budget {BUDGET}")[0] == expected_status
    )


def test_a_path_that_is_not_unicode_fails_alone(key):
    result = scan_models([Path("copy").rename(os.fsdecode(b"caf\xe9")), save_export("a")], key)
    assert [(model.model, model.case is None) for model in result.models] == [
        ("a", False),
        (r"caf\udce9", True),
    ]


def test_verify_needs_no_samples_for_a_local_model(workspace, key):
    assert sslwm.verify("copy", key, budget=BUDGET).licensee == "Beta"
    assert workspace.run("verify copy --key keys/acme.key --dry-run")[0] == 0
    with pytest.raises(sslwm.SslwmError, match="give --samples"):
        sslwm.verify(len, key)


@settings(derandomize=True, database=None, max_examples=25)
@given(st.lists(st.lists(st.text(), max_size=8), max_size=8))
def test_any_sequence_of_runs_keeps_the_bound_and_stays_in_the_directory(runs):
    index, earlier_items = ScanIndex(options=OPTIONS), []
    for names in runs:
        index = index.add_models(ModelEntry(name=name, source=name, digest="0") for name in names)
        items = ScanIndex.model_validate_json(index.model_dump_json()).list_items()
        assert items[: len(earlier_items)] == earlier_items
        assert sum(Fraction(1, item.bonferroni_factor) for item in items) < 1
        assert {item.case_path.parent for item in items} <= {Path("cases")}
        assert len({item.case_path.name.lower() for item in items}) == len(items)
        earlier_items = items


def test_the_factor_scales_p_and_never_clears_a_model(key):
    live_set = key.derive_live_set("text", 0)
    order = tuple(sorted(range(POOL_SIZE), key=lambda trigger: trigger not in live_set))
    ranking = Ranking(order, scores=(), queries=BUDGET, failures=0, diagnostic=None)
    uncorrected, corrected = (compute_verdict(ranking, key, "text", bonferroni_factor=n) for n in (1, 40))
    assert corrected.p_value == corrected.copies[0].p_value == 40 * uncorrected.p_value
    verdict = compute_verdict(ranking, key, "text", bonferroni_factor=2**53)
    assert (verdict.outcome, verdict.copies, verdict.p_value > 1e-3) == ("inconclusive", (), True)
