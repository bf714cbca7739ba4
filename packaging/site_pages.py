"""Makes the README the site's first page, and carries along the files that the pages link to."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> None:
    pages = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
    for page, source in (pages | {"CONTRIBUTING.md": "CONTRIBUTING.md"}).items():
        text = (ROOT / source).read_text().replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    linked = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for path in {"LICENSE", *re.findall(r"\]\(\.\./(examples/[^)]+)\)", linked)}:
        files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./(examples/|CONTRIBUTING)", r"](\1", markdown)
