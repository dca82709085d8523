"""Select the files that a model's loaders use. Only these are downloaded, hashed and shipped."""

import ast
import glob
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sslwm.encoders.file_trees import FileTree
from sslwm.errors import SslwmError, describe_error

ROOT = Path()
EXPORT_SUFFIXES = (
    *(".onnx", ".onnx_data", ".ort", ".gguf", ".h5", ".keras", ".msgpack", ".ot", ".tflite", ".pb"),
    *(".mlmodel", ".engine", ".pte"),
)
INDEX_SUFFIX = ".index.json"
_MAIN_CONDITION = "__name__ == '__main__'"

# One tuple for each storage format, in the loaders' order of preference. A repository may have both formats.
_WEIGHT_FILE_NAMES = (
    # transformers, sentence-transformers and timm
    (
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model.pth", "model.pth"),
    ),
    # open_clip
    (
        *("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors"),
        *("open_clip_pytorch_model.bin", "open_clip_pytorch_model.pth"),
    ),
)
# Where none of those names exists, timm and open_clip load the first file that matches one of these.
_FALLBACK_WEIGHT_PATTERNS = ("*.safetensors", "*.pth", "*.pth.tar", "*.bin")

# Every name in the `vocab_files_names` of transformers' tokenizers. A test compares it with the library.
VOCABULARY_FILE_NAMES = frozenset(
    {
        *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model", "tekken.json"),
        *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "dict.txt", "entity_vocab.json"),
        *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model"),
        *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
        *("prophetnet.tokenizer", "emoji.json", "normalizer.json", "byte_maps.json"),
        *("word_shape.json", "word_pronunciation.json"),
    }
)
# These may name remote code in `auto_map`, and versioned alternatives to themselves.
_TRANSFORMERS_CONFIG_NAMES = (
    *("config.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_SUPPORT_FILE_PATTERNS = (
    *VOCABULARY_FILE_NAMES,
    *_TRANSFORMERS_CONFIG_NAMES,
    *("special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    "open_clip_config.json",
    # sentence-transformers and its modules
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json"),
    *("lstm_config.json", "cnn_config.json", "wordembedding_config.json"),
    *("whitespacetokenizer_config.json", "phrasetokenizer_config.json"),
    # Heads that FlagEmbedding (sparse_linear.pt, colbert_linear.pt), SetFit and ColBERT load
    *("*_linear.pt", "*_linear.safetensors", "model_head.pkl", "config_setfit.json", "artifact.metadata"),
)
# Licences and model cards. It must not match private names such as licensees.txt or LICENSE-globex.pdf.
_DOCUMENTATION_NAME = re.compile(
    r"""(
        ((MODEL|THIRD[-_]PARTY)[-_])? (LICEN[CS]E|COPYING|NOTICES?|USE_POLICY)
        ([-_.](MODEL|WEIGHTS|CODE|MIT|APACHE|BSD|[AL]?GPL|LESSER)[-\d.]*)?
        | README([-_.](?:en|zh|cn|ja|ko|de|fr|es|ru))? | MODEL[-_]?CARD
    )(\.(md|txt|rst|pdf))? | modelcard\.json""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class WeightSet:
    """The weights of one network in one storage format: a single file, or shards and their index.

    `is_required` is set if the model cannot load without it, as for each route of a Router.
    """

    tensor_files: tuple[Path, ...]
    index_file: Path | None = None
    is_required: bool = False

    @property
    def paths(self) -> tuple[Path, ...]:
        return (*self.tensor_files, self.index_file) if self.index_file else self.tensor_files


@dataclass(frozen=True)
class ModelFiles:
    """A model's files by role, relative to its directory.

    Attributes:
        weight_sets: The weights that can carry the mark.
        support_files: Configs, tokenizer and processor files, remote code, and the weights of heads.
        extra_files: Licences, model cards and the files that `include` names. No loader needs them.
        excluded: Everything else. A directory is listed in place of its files if none of them is selected.
    """

    weight_sets: Sequence[WeightSet]
    support_files: Sequence[Path] = ()
    extra_files: Sequence[Path] = ()
    excluded: Sequence[Path] = ()

    @property
    def loader_files(self) -> list[Path]:
        """The files that determine the model's outputs."""
        return sorted(
            [*(path for weight_set in self.weight_sets for path in weight_set.paths), *self.support_files]
        )


def select_model_files(tree: FileTree, include: Sequence[str] = ()) -> ModelFiles:
    """Classify the files of a model directory. `include` has further paths, directories or glob patterns."""
    module_classes, custom_classes = _read_module_classes(tree), list_custom_module_classes(tree)
    weight_sets: list[WeightSet] = []
    support_files: set[Path] = set()
    for directory in sorted({ROOT, *module_classes}):
        support_files |= _find_support_files(tree, directory, custom_classes)
        is_head = directory != ROOT and "model_type" not in read_json(tree, directory / "config.json", dict)
        for rank, weight_file in enumerate(_find_weight_files(tree, directory)):
            weight_set = _read_weight_set(tree, weight_file, rank == 0 and directory in module_classes)
            if is_head:
                support_files.update(weight_set.paths)
            else:
                weight_sets.append(weight_set)
    weight_files = {path for weight_set in weight_sets for path in weight_set.paths}
    support_files -= weight_files
    documentation = {
        path
        for path in tree.list_entries(ROOT)
        if _DOCUMENTATION_NAME.fullmatch(path.name) and tree.is_file(path)
    }
    extra_files = (documentation | find_included_files(tree, include)) - weight_files - support_files
    excluded = _list_excluded(tree, weight_files | support_files | extra_files)
    return ModelFiles(weight_sets, sorted(support_files), sorted(extra_files), excluded)


def find_included_files(tree: FileTree, include: Sequence[str]) -> set[Path]:
    """Return the files that the paths, directories and glob patterns in `include` name."""
    included: set[Path] = set()
    for name in include:
        pattern = _validate_relative_path(name, "--include").as_posix()
        matches = {
            path
            for prefix in (pattern, glob.escape(pattern))
            for path in tree.find_files(prefix) | tree.find_files(f"{prefix}/**")
        }
        if not matches:
            raise SslwmError(
                f"--include {name!r} matches no file in {tree.root}. Give a path relative to that directory."
            )
        included |= matches
    return included


def list_custom_module_classes(tree: FileTree) -> list[str]:
    """Return the class of each sentence-transformers module that is not part of that library."""
    return [
        name for name in _read_module_classes(tree).values() if not name.startswith("sentence_transformers.")
    ]


def read_json[Content: (dict[str, Any], list[Any])](
    tree: FileTree, path: Path, content_type: type[Content]
) -> Content:
    """Parse the JSON object or array at `path`. A missing file gives an empty one."""
    if not tree.is_file(path):
        return content_type()
    try:
        content = json.loads(tree.read_bytes(path))
    except ValueError as error:
        raise SslwmError(f"{tree.root / path} is damaged ({describe_error(error)}). Restore it.") from None
    if not isinstance(content, content_type):
        raise SslwmError(f"{tree.root / path} is damaged (expected a {content_type.__name__}). Restore it.")
    return content


def _read_module_classes(tree: FileTree) -> dict[Path, str]:
    """Map the directory of each sentence-transformers module, nested ones included, to its class name."""
    pending = [
        (_validate_relative_path(module["path"], "modules.json"), module["type"])
        for module in read_json(tree, Path("modules.json"), list)
    ]
    module_classes: dict[Path, str] = {}
    while pending:
        directory, class_name = pending.pop()
        if directory in module_classes:
            continue
        module_classes[directory] = class_name
        # Older releases call the Router Asym, and store its routes in config.json.
        for config_name in ("router_config.json", "config.json"):
            config = read_json(tree, directory / config_name, dict)
            if "structure" in config:
                pending += [
                    (directory / _validate_relative_path(name, config_name), nested_class)
                    for name, nested_class in config.get("types", {}).items()
                ]
    return module_classes


def _find_weight_files(tree: FileTree, directory: Path) -> list[Path]:
    """Return the weight file or shard index that the loaders choose in `directory`, for each format."""
    config = read_json(tree, directory / "config.json", dict)
    if explicit_name := config.get("transformers_weights"):
        return [directory / _validate_relative_path(explicit_name, "config.json")]
    candidates = [
        [directory / name for name in names if tree.is_file(directory / name)] for names in _WEIGHT_FILE_NAMES
    ]
    if not any(candidates) and (
        "architecture" in config or tree.is_file(directory / "open_clip_config.json")
    ):
        candidates = [
            [path for pattern in _FALLBACK_WEIGHT_PATTERNS for path in _match_files(tree, directory, pattern)]
        ]
    return [paths[0] for paths in candidates if paths]


def _read_weight_set(tree: FileTree, path: Path, is_required: bool) -> WeightSet:
    if not path.name.endswith(INDEX_SUFFIX):
        return WeightSet((path,), None, is_required)
    shard_names = set(read_json(tree, path, dict).get("weight_map", {}).values())
    shards = sorted(path.parent / _validate_relative_path(name, path.name) for name in shard_names)
    if missing_shards := [shard for shard in shards if not tree.is_file(shard)]:
        raise SslwmError(
            f"{tree.root / path} lists the shard {missing_shards[0]}, which is missing. Restore it."
        )
    return WeightSet(tuple(shards), path, is_required)


def _find_support_files(tree: FileTree, directory: Path, custom_classes: Iterable[str]) -> set[Path]:
    paths = {path for pattern in _SUPPORT_FILE_PATTERNS for path in _match_files(tree, directory, pattern)}
    class_names = list(custom_classes)
    for config_name in _TRANSFORMERS_CONFIG_NAMES:
        config = read_json(tree, directory / config_name, dict)
        class_names += _iterate_class_names(config)
        for name in (*config.get("configuration_files", ()), *config.get("fast_tokenizer_files", ())):
            paths.add(directory / _validate_relative_path(name, config_name))
    # "owner/repository--module.Class" is in another repository, and is not an identifier.
    modules = [name.split(".")[:-1] for name in class_names if name.replace(".", "").isidentifier()]
    return set(filter(tree.is_file, paths)) | _find_remote_code(tree, directory, modules)


def _iterate_class_names(config: dict[str, Any]) -> Iterator[str]:
    """Yield each "module.Class" that `config`, or a config nested in it, names as remote code."""
    auto_map = config.get("auto_map") or ()
    # A tokenizer's entry is a pair of slow and fast classes, either of which may be null.
    for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        yield from filter(None, [entry] if isinstance(entry, str) else entry or ())
    yield from (pipeline["impl"] for pipeline in (config.get("custom_pipelines") or {}).values())
    for value in config.values():
        if isinstance(value, dict):
            yield from _iterate_class_names(value)


def _find_remote_code(tree: FileTree, directory: Path, modules: Iterable[Sequence[str]]) -> set[Path]:
    """Return the source files of `modules` and of all that they import, and the data files that they name.

    Each module is a sequence of name components, relative to `directory`. The code is parsed, never run.
    """
    pending = [path for module in modules for path in _list_module_files(directory, module)]
    data_files = {path.name: path for path in tree.list_entries(directory) if _is_data_file_name(path.name)}
    found: set[Path] = set()
    while pending:
        path = pending.pop()
        if path in found or not tree.is_file(path):
            continue
        found.add(path)
        if path.suffix != ".py":
            continue
        for node in _iterate_library_nodes(ast.parse(tree.read_bytes(path), path)):
            match node:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        pending += _list_module_files(directory, alias.name.split("."))
                case ast.ImportFrom(module=module, names=aliases, level=level) if level <= len(path.parents):
                    package = path.parents[level - 1] if level else directory
                    for alias in aliases:
                        pending += _list_module_files(
                            package, [*(module.split(".") if module else ()), alias.name]
                        )
                case ast.Constant(value=str(name)) if name in data_files:
                    pending.append(data_files[name])
    return found


def _iterate_library_nodes(module: ast.Module) -> Iterator[ast.AST]:
    """Yield the nodes outside the `__main__` block, which no loader runs and which may name private data.

    Its relative imports are kept, since transformers requires the file of each one.
    """
    for statement in module.body:
        is_main_block = isinstance(statement, ast.If) and ast.unparse(statement.test) == _MAIN_CONDITION
        for node in ast.walk(statement):
            if not is_main_block or (isinstance(node, ast.ImportFrom) and node.level):
                yield node


def _list_module_files(directory: Path, module: Sequence[str]) -> list[Path]:
    """Return every file that importing `module` from `directory` may execute, whether or not it exists."""
    packages = [directory.joinpath(*module[:length]) for length in range(1, len(module) + 1)]
    return [path for package in packages for path in (package.with_suffix(".py"), package / "__init__.py")]


def _is_data_file_name(name: str) -> bool:
    """Remote code often names every format of the weights, but only the selected one may ship."""
    is_weights = name.endswith(EXPORT_SUFFIXES) or any(name in names for names in _WEIGHT_FILE_NAMES)
    return "." in name and not name.startswith(".") and not is_weights and name != "training_args.bin"


def _match_files(tree: FileTree, directory: Path, pattern: str) -> list[Path]:
    return sorted(tree.find_files((Path(glob.escape(directory.as_posix())) / pattern).as_posix()))


def _list_excluded(tree: FileTree, selected: set[Path]) -> list[Path]:
    directories = {ROOT, *(parent for path in selected for parent in path.parents)}
    entries = {entry for directory in directories for entry in tree.list_entries(directory)}
    return sorted(entries - selected - directories)


def _validate_relative_path(name: str, origin: str) -> Path:
    """Return `name` as a path. `origin` is the file or option that it comes from."""
    path = Path(name)
    if path.anchor or ".." in path.parts:
        raise SslwmError(
            f"{origin} names {name!r}, which is outside the model directory. Use a relative path inside it."
        )
    return path
