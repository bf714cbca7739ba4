"""Turns the docstrings' lines of fields, and their Sphinx roles, into Markdown."""

import re
from typing import Any

import griffe


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = re.sub(r":(class|func|meth):`", "`", obj.docstring.value)
            obj.docstring.value = re.sub(r"^(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
