"""Every example in the manual and in `--help` is checked against the code, and the quick ones are run."""

import ast
import inspect
import json
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

import sslwm
from sslwm.cases.schema import CaseManifest, CaseSettings
from sslwm.cases.transcript import Record
from sslwm.cli.app import app
from sslwm.keys.key import _KeyFile
from sslwm.keys.records import _JournalFile, _LedgerFile, _OriginFile
from tests import markdown_parser
from tests.cases.server import serve_bytes
from tests.cases.simulated import BUDGET, KEY, TEXTS, make_images, predict_marked_text, respond_marked_text
from tests.cases.workspace import SUSPECTS, VERIFY, workspace_fixture  # noqa: F401
from tests.keys.authority import Authority, needs_openssl

SSLWM = typer.main.get_command(app)
# What needs no model. `verify` and `probe` are run on a service, with or without an API.
QUICK = {"keygen", "commit", "copies", "export", "recheck", "Key", "verify", "probe"}
for_each_page = pytest.mark.parametrize("page", markdown_parser.PAGES, ids=lambda page: page.name)


def list_leaf_commands(command=SSLWM, path=()):
    """Each command that does something, by the words that name it."""
    if not getattr(command, "commands", None):
        return {path: command}
    return {
        words: leaf
        for name, item in command.commands.items()
        for words, leaf in list_leaf_commands(item, (*path, name)).items()
    }


def parse_arguments(arguments):
    """Raises a usage error for an unknown command, option or choice, or for a missing one."""
    if "--help" not in arguments:
        [(words, command)] = [
            item for item in list_leaf_commands().items() if list(item[0]) == arguments[: len(item[0])]
        ]
        command.make_context("sslwm", arguments[len(words) :])


def list_script_options(script):
    source = script.read_text()
    # Callers first: build_model_parser calls build_parser.
    for helper in ("build_model_parser(", "build_parser(", "add_copy_options("):
        if helper in source and "from arguments import" in source:
            shared = script.with_name("arguments.py").read_text()
            source += shared.partition(f"def {helper}")[2].partition("\ndef ")[0]
    return set(re.findall(r"[\"'](--[a-z][\w-]*)", source))


@pytest.mark.parametrize("words", [(), *list_leaf_commands()], ids=" ".join)
def test_each_commands_help_is_plain_and_has_an_example_that_can_be_pasted(workspace, words):
    status, text, _ = workspace.run(f"{' '.join(words)} --help")
    assert (status, "\x1b" in text) == (0, False)
    example = text.partition("Example:")[2].partition("\n\n")[0]
    examples = list(markdown_parser.find_commands(example, "sslwm"))
    assert len(examples) == len(example.replace("\\\n", "").splitlines()) > 0
    for arguments in examples:
        parse_arguments(arguments)


@for_each_page
def test_commands_and_options_exist(page):
    scripts = [block.code for block in markdown_parser.read_code_blocks(page) if block.language in ("sh", "")]
    for script in scripts:
        for arguments in markdown_parser.find_commands(script, "sslwm"):
            parse_arguments(arguments)
    for text in scripts + markdown_parser.read_code_spans(page):
        for name in re.findall(r"\b(?:benchmarks|examples)/\w+\.py", text):
            for arguments in markdown_parser.find_commands(text + " ", re.escape(name)):
                assert {word for word in arguments if word.startswith("--")} <= list_script_options(
                    markdown_parser.ROOT / name
                )

    known = {
        "--help",
        *(name for leaf in list_leaf_commands().values() for item in leaf.params for name in item.opts),
    }
    known = known.union(
        *map(
            list_script_options,
            [*markdown_parser.ROOT.glob("benchmarks/*.py"), *markdown_parser.ROOT.glob("examples/*.py")],
        )
    )
    for span in markdown_parser.read_code_spans(page):
        if span.startswith(("--", "sslwm ")):
            assert set(re.findall(r"--[a-z][\w-]*", span)) <= known
        if named := re.match(r"sslwm ([a-z]+)", span):
            assert named[1] in SSLWM.commands


@for_each_page
def test_links_lead_somewhere(page):
    for link in markdown_parser.read_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in markdown_parser.read_anchors(target), link


def find_sslwm_calls(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and re.fullmatch(r"sslwm(\.\w+)+", ast.unparse(node.func)):
            yield node


@for_each_page
def test_python_examples_fit_the_signatures(page):
    for code in (
        block.code for block in markdown_parser.read_code_blocks(page) if block.language == "python"
    ):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sslwm"):
                exec(ast.unparse(node), {})
        for call in find_sslwm_calls(code):
            function = eval(ast.unparse(call.func), {"sslwm": sslwm})
            inspect.signature(function).bind(*call.args, **{word.arg: None for word in call.keywords})


def is_quick(arguments):
    is_service = "--by-hand" in arguments or any(word.startswith("https://") for word in arguments)
    return arguments[0] in QUICK and (is_service or arguments[0] not in ("verify", "probe"))


def is_quick_python(code):
    used = {ast.unparse(call.func).split(".")[1] for call in find_sslwm_calls(code)}
    imports = set(re.findall(r"^\s*(?:import|from) ([\w.]+)", code, re.MULTILINE))
    return used and used <= QUICK and imports <= {"sslwm"} and "://" not in code


def respond_to_example(body):
    if rows := json.loads(body).get("rows"):
        return json.dumps({"rows": [{"tag": "news"}] * len(rows)}).encode()
    return respond_marked_text(body)


@needs_openssl
@for_each_page
def test_quick_examples_run(page, workspace, tmp_path):
    """The files that examples name are there, and every URL becomes that of a server on this machine."""
    steps = []
    for language, code in markdown_parser.read_code_blocks(page):
        steps += [code] if language == "python" and is_quick_python(code) else []
        steps += (
            filter(is_quick, markdown_parser.find_commands(code, "sslwm")) if language in ("sh", "") else []
        )
    if not steps:
        pytest.skip("no quick example")
    authority = Authority(tmp_path / "authority")
    shutil.copy("authority/root.pem", "authority.pem")
    Path("photos").mkdir()
    for number, image in enumerate(make_images()):
        image.save(f"photos/{number}.png")

    with serve_bytes(respond_to_example) as api, serve_bytes(authority.reply) as tsa:
        for step in steps:
            if isinstance(step, str):
                exec(
                    step,
                    {"sslwm": sslwm, "classify": predict_marked_text, "texts": TEXTS, "key": workspace.key},
                )
                continue
            line = re.sub(r"https?://[\w.:-]+", tsa if "--authority" in step else api, shlex.join(step))
            prepare_example_files(step, workspace)
            status, _, error = workspace.run(
                line + (f" --rate 1e6 --budget {BUDGET}" if step[0] == "verify" else "")
            )
            assert status == 0 or ("--by-hand" in step and "queries are waiting" in error), (line, error)


def prepare_example_files(arguments, workspace):
    """What a reader would have by now, and none of what the command is to make."""
    given = dict(pairwise(arguments))
    if given.get("--samples", "").endswith(".csv"):
        Path(given["--samples"]).write_text("\n".join(["review", *TEXTS]))
    if "--token-env" in given:
        workspace.monkeypatch.setenv(given["--token-env"], "a token")
    if arguments[0] == "keygen":
        # The simulated service carries this secret's mark.
        workspace.monkeypatch.setattr(
            "sslwm.keys.key.secrets", SimpleNamespace(token_bytes=lambda _: KEY.secret)
        )
        for old in Path().glob(f"{given['--out']}*"):
            (shutil.rmtree if old.is_dir() else Path.unlink)(old)
    elif "--out" in given:
        shutil.rmtree(given["--out"], ignore_errors=True)
    if arguments[0] in ("export", "recheck") and not Path(arguments[1]).exists():
        workspace.run(f"verify {SUSPECTS}:predict_marked_text {VERIFY} --out {arguments[1]}")


@pytest.mark.parametrize(
    "schema", [_KeyFile, _LedgerFile, _JournalFile, _OriginFile, CaseSettings, Record, CaseManifest]
)
def test_every_field_of_a_format_is_documented(schema):
    described = schema.model_json_schema()
    fields = {
        name
        for part in (described, *described.get("$defs", {}).values())
        for name in part.get("properties", ())
    }
    assert fields <= set(markdown_parser.read_code_spans(markdown_parser.ROOT / "docs/formats.md"))
