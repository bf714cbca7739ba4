"""Lets an adapter check the parts of a trainer that it relies on, before it changes any."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType


def _parameters(body: list[ast.stmt], path: list[str]) -> list[str] | None:
    for node in reversed(body):
        if isinstance(node, ast.ClassDef) and node.name == path[0] and path[1:]:
            return _parameters(node.body, path[1:])
        if isinstance(node, ast.FunctionDef) and [node.name] == path:
            return [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)]
    return None


def require(
    package: ModuleType, releases: Sequence[str], functions: Mapping[str, Mapping[str, str]]
) -> None:
    """Raises ImportError unless the release is known and its functions take the known parameters.

    ``releases`` are like ``"1.20"`` or ``"0.9.1"``. ``functions`` has, for each module, qualified
    names and the parameters that they begin with. It reads source, and so imports nothing heavy.
    """
    name, version = package.__name__, package.__version__

    def refuse(reason: str) -> ImportError:
        return ImportError(
            f"rlguard.{name} knows {name} {' and '.join(releases)}, but {reason}. Nothing was "
            f"changed. Run `pip install '{name}=={releases[-1]}.*'`, or upgrade rlguard"
        )

    if not any(f"{version}.".startswith(f"{release}.") for release in releases):
        raise refuse(f"this is {version}")
    for module, expected in functions.items():
        file = Path(package.__path__[0], *module.split(".")).with_suffix(".py")
        body = ast.parse(file.read_bytes()).body if file.exists() else []
        for function, words in expected.items():
            found = _parameters(body, function.split("."))
            if found is None or found[: len(words.split())] != words.split():
                raise refuse(f"this {version} has another {name}.{module}.{function}")
