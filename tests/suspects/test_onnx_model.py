import json
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from sslwm import SslwmError
from tests.suspects.mock_hub import hub_fixture  # noqa: F401
from tests.suspects.serving import IMAGES, PAIRS, open_test_suspect, query_suspect


def save_graph(path, graph):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> g {graph}'), path)
    return path


def save_tokenizer(directory, vocabulary):
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))


def save_color_model(directory, shape, axes):
    return save_graph(
        directory / "model.onnx",
        f"""(float[{shape}] pixels) => (float[N, 3] means, int64[N] top) {{
            means = ReduceMean <axes = {axes}, keepdims = 0> (pixels)
            top = ArgMax <axis = 1, keepdims = 0> (means)
        }}""",
    )


@pytest.mark.parametrize(("shape", "axes"), [("1, 3, 8, 8", [2, 3]), ("N, 8, 8, 3", [1, 2])])
def test_an_image_model_gets_normalized_pixels(tmp_path, shape, axes):
    model = save_color_model(tmp_path, shape, axes)
    assert query_suspect(model, IMAGES[:1], mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25)) == [[2, -2, -2]]
    assert (
        query_suspect(model, IMAGES, answer="scores")
        == query_suspect(model, IMAGES, reply_path="top")
        == ["0", "2", "0"]
    )


@pytest.mark.parametrize("length", ["T", 6])
def test_a_text_model_uses_the_tokenizer_beside_it(tmp_path, length):
    model = save_graph(
        tmp_path / "model.onnx",
        f"""(int64[N, {length}] input_ids, int64[N, {length}] attention_mask) => (int64[N] highest) {{
            kept = Mul (input_ids, attention_mask)
            highest = ReduceMax <axes = [1], keepdims = 0> (kept)
        }}""",
    )
    with pytest.raises(SslwmError, match=r"tokenizer\.json"):
        open_test_suspect(model)
    save_tokenizer(tmp_path, {"?": 0, "cat": 1, "dog": 2})
    assert query_suspect(model, ["a cat", "cat and dog", "none " * 600 + "dog"]) == ["1", "2", "0"]


def test_a_string_model_gets_the_text(tmp_path):
    model = save_graph(
        tmp_path / "model.onnx", "(string[N, 1] text) => (string[N, 1] same) { same = Identity (text) }"
    )
    assert query_suspect(model, ["a", "żółć"]) == ["a", "żółć"]
    assert query_suspect(model, PAIRS[:1]) == ["ab c"]


def test_errors_name_what_is_missing(tmp_path, monkeypatch):
    model = save_color_model(tmp_path, "N, 3, H, W", [2, 3])
    assert query_suspect(model, IMAGES[:1], image_size=4, answer="scores") == ["0"]
    for target, modality, options, remedy in [
        (model, "image", {}, "--image-size"),
        (model, "image", {"reply_path": "logits"}, "means"),
        (model, "text", {}, "module:function"),
        (tmp_path / "absent.onnx", "image", {}, "Check the file"),
    ]:
        with pytest.raises(SslwmError, match=remedy):
            open_test_suspect(target, modality, **options)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SslwmError, match="pip install"):
        open_test_suspect(model)


def save_identity_model(directory, input_type, size=1):
    """Save a model that outputs its input image, flattened."""
    return save_graph(
        directory / "model.onnx",
        f"""({input_type}[1, {size}, {size}, 3] pixels) => (float[1, {3 * size * size}] values) {{
            floats = Cast <to = 1> (pixels)
            values = Flatten (floats)
        }}""",
    )


@pytest.mark.parametrize(("input_type", "offset"), [("uint8", 0), ("int32", 0), ("int64", 0), ("int8", -128)])
def test_an_integer_input_gets_every_pixel_value_exactly(input_type, offset, tmp_path):
    pixels = np.arange(16 * 16 * 3).reshape(16, 16, 3) % 256
    [values] = query_suspect(
        save_identity_model(tmp_path, input_type, 16), [Image.fromarray(pixels.astype(np.uint8))]
    )
    assert values == (pixels.ravel() + offset).tolist()


def test_a_float16_input_gets_normalized_pixels(tmp_path):
    [expected] = query_suspect(save_identity_model(tmp_path, "float"), IMAGES[:1])
    assert query_suspect(save_identity_model(tmp_path, "float16"), IMAGES[:1]) == [
        pytest.approx(expected, abs=0.01)
    ]


def test_an_unsupported_input_type_is_refused(tmp_path):
    with pytest.raises(SslwmError, match=r"pixels has unsupported type tensor\(bool\)"):
        open_test_suspect(save_identity_model(tmp_path, "bool"), "image")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"image_mean": [0.5, 0.5, 0.5], "image_std": 0.5}, [1, -1, -1]),
        ({"do_rescale": False, "do_normalize": False}, [255, 0, 0]),
    ],
)
def test_the_exported_image_processor_sets_the_default_normalization(config, expected, tmp_path):
    model = save_identity_model(tmp_path, "float")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert query_suspect(model, IMAGES[:1]) == [pytest.approx(expected)]
    assert query_suspect(model, IMAGES[:1], mean=(0, 0, 0), std=(1, 1, 1)) == [[1, 0, 0]]


def test_an_output_without_a_batch_axis_is_kept_whole(tmp_path):
    model = save_graph(
        tmp_path / "model.onnx",
        """(float[1, 3, 8, 8] pixels) => (float[3] means) {
            means = ReduceMean <axes = [0, 2, 3], keepdims = 0> (pixels)
        }""",
    )
    assert query_suspect(model, IMAGES, answer="scores") == ["0", "2", "0"]


def test_logits_are_preferred_to_hidden_states_and_a_whole_score_stays_a_score(tmp_path):
    model = save_graph(
        tmp_path / "model.onnx",
        """(float[1, 3, 8, 8] pixels) => (float[1, 3, 8, 8] hidden_states, float[1] logits) {
            hidden_states = Identity (pixels)
            logits = ReduceMax <axes = [1, 2, 3], keepdims = 0> (pixels)
        }""",
    )
    assert query_suspect(model, IMAGES[:1], mean=(0, 0, 0), std=(1, 1, 1)) == [[1.0]]


def test_padding_uses_the_padding_token_and_is_not_pooled(tmp_path):
    model = save_graph(
        tmp_path / "model.onnx",
        """(int64[1, 4] input_ids, int64[1, 4] attention_mask) => (float[1, 4, 1] states, int64[1, 4] ids) {
            ids = Identity (input_ids)
            floats = Cast <to = 1> (input_ids)
            axes = Constant <value = int64[1] {2}> ()
            states = Unsqueeze (floats, axes)
        }""",
    )
    save_tokenizer(tmp_path, {"?": 0, "<pad>": 1, "cat": 2, "dog": 3})
    assert query_suspect(model, ["cat dog"], reply_path="ids") == [[2, 3, 1, 1]]
    assert query_suspect(model, ["cat dog"]) == [[2.5]]


def test_settings_cover_the_tokenizer_and_token_ids_never_overflow(tmp_path):
    model = save_graph(
        tmp_path / "model.onnx", "(uint8[1, T] input_ids) => (uint8[1, T] ids) { ids = Identity (input_ids) }"
    )
    save_tokenizer(tmp_path, {"?": 0, "cat": 1})
    original_settings = open_test_suspect(model).settings()
    save_tokenizer(tmp_path, {"?": 0, "cat": 300})
    assert open_test_suspect(model).settings() != original_settings
    with pytest.raises(SslwmError, match="cannot hold the token id 300"):
        query_suspect(model, ["cat"])


@pytest.mark.parametrize("is_constant_node", [False, True])
def test_settings_cover_external_data(is_constant_node, tmp_path):
    def save_external_model(directory, scale):
        model = onnx.load(save_identity_model(tmp_path, "float"))
        tensor = onnx.numpy_helper.from_array(np.full(3, scale, np.float32), "scale")
        if is_constant_node:
            model.graph.node.append(onnx.helper.make_node("Constant", [], ["scale"], value=tensor))
        else:
            model.graph.initializer.append(tensor)
        model.graph.node.append(onnx.helper.make_node("Mul", ["values", "scale"], ["scaled"]))
        model.graph.output[0].name = "scaled"
        directory.mkdir()
        path = directory / "model.onnx"
        onnx.save(
            model,
            path,
            save_as_external_data=True,
            location="weights",
            size_threshold=0,
            convert_attribute=True,
        )
        return path

    paths = [save_external_model(tmp_path / name, scale) for name, scale in (("a", 1), ("b", 2), ("c", 1))]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    first, different, same = (open_test_suspect(path, "image").settings() for path in paths)
    assert first == same != different


def save_passthrough_model(directory, shape, input_type="uint8"):
    """Save a model that outputs each input image as one row of floats."""
    return save_graph(
        directory / "model.onnx",
        f"""({input_type}[{shape}] pixels) => (float[N, M] values) {{
            floats = Cast <to = 1> (pixels)
            values = Flatten <axis = {shape.count(",") - 2}> (floats)
        }}""",
    )


@pytest.mark.parametrize(
    ("shape", "mode", "axes"),
    [
        ("N, 3, 6, 10", "RGB", (2, 0, 1)),
        ("N, 6, 10, 3", "RGB", (0, 1, 2)),
        ("3, 6, 10", "RGB", (2, 0, 1)),
        ("N, 1, 6, 10", "L", (2, 0, 1)),
        ("N, 6, 10, 1", "L", (0, 1, 2)),
        ("N, 4, 6, 10", "RGBA", (2, 0, 1)),
    ],
)
def test_an_image_has_the_declared_shape_and_channels(shape, mode, axes, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8))
    expected = np.atleast_3d(np.asarray(image.convert(mode).resize((10, 6)))).transpose(axes)
    assert query_suspect(save_passthrough_model(tmp_path, shape), [image]) == [expected.ravel().tolist()]


def test_a_gray_float_input_gets_the_mean_normalization(tmp_path):
    model = save_passthrough_model(tmp_path, "N, 1, 1, 2", "float16")
    white = Image.new("RGB", (4, 4), "white")
    assert query_suspect(model, [white], mean=(0.4, 0.5, 0.6), std=(0.25, 0.25, 0.25)) == [[2, 2]]


@pytest.mark.parametrize(
    ("size_fields", "pixel_count"),
    [
        ({"size": {"height": 2, "width": 5}}, 10),
        ({"size": {"shortest_edge": 8}, "crop_size": {"height": 4, "width": 4}}, 16),
        ({"size": {"shortest_edge": 3}, "crop_size": 2, "do_center_crop": False}, 9),
    ],
)
def test_the_exported_image_processor_sets_a_dynamic_size(size_fields, pixel_count, tmp_path):
    model = save_passthrough_model(tmp_path, "N, C, H, W", "float")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(size_fields | {"do_normalize": False}))
    assert np.shape(query_suspect(model, IMAGES[:1])) == (1, 3 * pixel_count)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("N, 3, 100000, 8", "side of 100,000"),
        ("5000, 3, 8, 8", "batch size of 5,000"),
        ("N, 13, 8, 8", "13 channels"),
    ],
)
def test_an_input_shape_beyond_the_limits_is_refused(shape, message, tmp_path):
    with pytest.raises(SslwmError, match=message):
        open_test_suspect(save_passthrough_model(tmp_path, shape), "image")


@pytest.mark.parametrize("batch_size", [2, 4])
def test_a_fixed_batch_size_is_filled(batch_size, tmp_path):
    model = save_color_model(tmp_path, f"{batch_size}, 3, 8, 8", [2, 3])
    assert query_suspect(model, IMAGES, answer="scores") == ["0", "2", "0"]
    model = save_graph(
        tmp_path / "text.onnx",
        f"""(int64[{batch_size}, T] input_ids, int64[{batch_size}, T] attention_mask,
             int64[{batch_size}, T] position_ids) => (float[{batch_size}, T, 1] states) {{
            sums = Add (input_ids, position_ids)
            floats = Cast <to = 1> (sums)
            axes = Constant <value = int64[1] {{2}}> ()
            states = Unsqueeze (floats, axes)
        }}""",
    )
    save_tokenizer(tmp_path, {"?": 0, "cat": 10, "dog": 20})
    assert query_suspect(model, ["cat", "cat dog", "dog"]) == [[10], [15.5], [20]]


@pytest.mark.parametrize(
    ("input_shape", "operator"),
    [
        ("N, 3, 8, 8", "GlobalAveragePool"),
        ("N, 3, 8, 8", "Identity"),
        ("N, 8, 8, 3", "Identity"),
        ("N, 1, 1, 3", "Identity"),
    ],
)
def test_a_feature_map_is_averaged_to_its_channels(input_shape, operator, tmp_path):
    model = save_graph(
        tmp_path / "model.onnx",
        f"(float[{input_shape}] pixels) => (float[N, A, B, C] features) {{ features = {operator} (pixels) }}",
    )
    assert query_suspect(model, IMAGES[:2], mean=(0, 0, 0), std=(1, 1, 1)) == [[1, 0, 0], [0, 0, 1]]


def test_an_export_opens_by_its_directory_or_hub_id(tmp_path, hub):
    directory = tmp_path / "export"
    (directory / "onnx").mkdir(parents=True)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        g (int64[N, T] input_ids) => (int64[N, T] scaled) { scaled = Mul (input_ids, scale) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([3]), "scale"))
    onnx.save(
        model, directory / "onnx/model.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    (directory / "onnx/model_quantized.onnx").write_bytes(b"not needed")
    (directory / "config.json").write_text('{"model_type": "bert"}')
    save_tokenizer(directory, {"?": 0, "cat": 1, "dog": 2})
    commit = hub.publish_directory("globex/export", directory, "v2")

    assert query_suspect(directory, ["cat dog"]) == query_suspect("globex/export@v2", ["cat dog"]) == [[3, 6]]
    assert "onnx/model_quantized.onnx" not in hub.downloaded_names
    expected = {"name": "globex/export@v2", "revision": commit, "graph": "onnx/model.onnx"}
    assert open_test_suspect("globex/export@v2").settings().items() >= expected.items()


def test_a_directory_of_several_graphs_asks_which(tmp_path):
    for name in ("encoder.onnx", "decoder.onnx"):
        save_identity_model(tmp_path, "float").rename(tmp_path / name)
    with pytest.raises(SslwmError, match=r"has 2 ONNX graphs.*Name the file"):
        open_test_suspect(tmp_path, "image")


def test_external_data_outside_the_directory_is_refused(tmp_path):
    (tmp_path / "upload").mkdir()
    (tmp_path / "private").write_bytes(bytes(4))
    path = save_identity_model(tmp_path / "upload", "float")
    model = onnx.load(path)
    tensor = model.graph.initializer.add(name="weight", data_type=onnx.TensorProto.FLOAT, dims=[1])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="../private")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(SslwmError, match=r"'\.\./private' is not a file in its directory"):
        open_test_suspect(path, "image")
