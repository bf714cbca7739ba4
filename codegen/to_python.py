"""The Python of a family, and of the results."""

import inspect
import textwrap
from collections.abc import Iterable
from itertools import groupby

from codegen.model import REQUIRED, Argument, Family, Field, Operator, Result

# The linter removes those that a file does not use.
_IMPORTS = """
from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlguard._arguments import OnNonfinite, as_list, as_tensor, listed, number_or_tensor, rules_of
from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._packing import call_packed
from rlguard._shards import group_name
"""
_BACKWARD = '''
    def backward(self) -> None:
        """Short for `value.backward()`."""
        torch.autograd.backward(self.value)
'''
_FIELD_TYPES = {
    "tensor": "Tensor",
    "optional": "Tensor | None",
    "health": "Health",
    "metrics": "dict[str, Tensor]",
    "argument": "float",
}


def _docstring(text: str, parts: Iterable[Argument | Field] = (), indent: str = "    ") -> str:
    paragraphs = [textwrap.fill(p, 93) for p in inspect.cleandoc(text).split("\n\n")]
    notes = [
        textwrap.fill(f"{p.name}: {p.doc}", 93, subsequent_indent="    ") for p in parts if p.doc
    ]
    body = "\n\n".join(filter(None, [*paragraphs, "\n".join(notes)]))
    end = "\n" if "\n" in body else ""
    return textwrap.indent(f'"""{body}{end}"""\n', indent)


def results_module(results: Iterable[Result]) -> str:
    text = '"""The results of operations. Read them by field name: fields may be added."""\n'
    text += _IMPORTS
    for result in results:
        text += f"\n@dataclass(frozen=True, eq=False)\nclass {result.name}:\n"
        text += _docstring(result.doc, result.fields)
        for field in result.fields:
            default = "" if field.default is None else f" = {field.default}"
            text += f"    {field.name}: {_FIELD_TYPES[field.kind]}{default}\n"
        text += _BACKWARD if result.is_loss else ""
    return text


def _declared(argument: Argument) -> str:
    default = "" if argument.default is REQUIRED else f" = {argument.default!r}"
    return f"{argument.name}: {argument.python.type}{default}"


def _body(op: Operator) -> list[str]:
    passed = [a.python.passed.format(a.name, operation=op.name) for a in op.arguments]
    overload, first = f"ops.{op.name}.default", op.inputs[0].name
    if any(option.name == "offsets" for option in op.options):
        per_token = tuple(op.results.index(f.name) for f in op.fields if f.per_token)
        called = f"call_packed({overload}, {per_token}, {', '.join(passed)})"
    else:
        called = f"call({overload}, {', '.join(passed)})"
    if not isinstance(op.result, Result):
        return ["with torch.no_grad():", f"    {called}", f"return {first}"]

    def taken(name: str) -> str:
        return f"results[{op.results.index(name)}]"

    def value(field: Field) -> str:
        if field.kind in ("metrics", "argument"):
            return field.name if op.metrics or field.kind == "argument" else "{}"
        if field.name not in op.results:
            return first
        return f"Health({taken('health')})" if field.kind == "health" else taken(field.name)

    lines = [f"results = {called}"]
    if op.metrics:
        lines.append("metrics = {}")
    for option, chosen in groupby(enumerate(op.metrics), lambda pair: pair[1].option):
        if option:
            lines.append(f"if {op.option(option).python.is_set.format(option)}:")
        indent = "    " if option else ""
        lines += [f"{indent}metrics[{m.name!r}] = {taken(f'metric{k}')}" for k, m in chosen]
    return [*lines, f"return {op.result.name}({', '.join(map(value, op.fields))})"]


def family_module(family: Family, results: Iterable[Result]) -> str:
    text = _docstring(family.doc, indent="") + _IMPORTS
    text += f"from rlguard._generated.results import {', '.join(r.name for r in results)}\n"
    if any(option.name == "group" for op in family.operators for option in op.options):
        text += "\nif TYPE_CHECKING:\n    from torch.distributed import ProcessGroup\n"
    for op in (op for op in family.operators if op.is_public):
        arguments = ", ".join([*map(_declared, op.inputs), "*", *map(_declared, op.options)])
        result = op.result.name if isinstance(op.result, Result) else "Tensor"
        text += f"\ndef {op.name}({arguments}) -> {result}:\n{_docstring(op.doc, op.options)}"
        text += "".join(f"    {line}\n" for line in _body(op))
    return text


def package_module(families: Iterable[Family], results: Iterable[Result]) -> str:
    exported = {f.name: [op.name for op in f.operators if op.is_public] for f in families}
    exported["results"] = [result.name for result in results]
    imports = "".join(
        f"from rlguard._generated.{module} import {', '.join(names)}\n"
        for module, names in exported.items()
        if names
    )
    names = sorted(name for names in exported.values() for name in names)
    return f'"""The public calls and their results."""\n\n{imports}\n__all__ = {names}\n'
