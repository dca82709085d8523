"""The examples, code spans and links of the README and the docs, read from the Markdown."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_MARKDOWN = MarkdownIt("commonmark").enable("table")


class Block(NamedTuple):
    language: str
    code: str


def read_code_blocks(page):
    return [Block(token.info, token.content) for token in _parse_tokens(page) if token.type == "fence"]


def read_code_spans(page):
    return [child.content for child in _parse_inline_tokens(page) if child.type == "code_inline"]


def read_links(page):
    """Return the links that point inside the project."""
    links = [child.attrs.get("href") or child.attrs.get("src") for child in _parse_inline_tokens(page)]
    links += re.findall(r'<img src="([^"]+)"', page.read_text())
    return [link for link in links if link and "://" not in link]


def read_anchors(page):
    tokens = _parse_tokens(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def find_commands(script, program):
    """The arguments of each call of `program`, a pattern, in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        for rest in re.findall(rf"(?:^|[\s/]){program}\s+(.*?)(?=\s(?:&&|\||>|#)|$)", line):
            yield shlex.split(rest)


def _parse_tokens(page):
    return _MARKDOWN.parse(page.read_text(encoding="utf-8"))


def _parse_inline_tokens(page):
    return [child for token in _parse_tokens(page) for child in token.children or ()]
