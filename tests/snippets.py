"""The code blocks of the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return blocks_in(page.read_text(), language)


def blocks_in(text, language):
    """But for the recipes, which have tests of their own."""
    return [
        code
        for mark, found, code in _BLOCK.findall(text)
        if found == language and not mark.startswith("recipe:")
    ]


def marked(mark):
    """The block under the comment `<!-- mark -->`."""
    (code,) = (
        code
        for page in PAGES
        for found, _, code in _BLOCK.findall(page.read_text())
        if found == mark
    )
    return code
