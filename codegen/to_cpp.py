"""The C++ of a family: its public header, and what joins its kernels to the dispatcher."""

import inspect
import json
import re
from collections.abc import Iterable, Sequence

from codegen.model import REQUIRED, Argument, Family, Field, Operator, Parameter, Result

_TYPES = {
    "Tensor": "const at::Tensor&",
    "Tensor?": "const std::optional<at::Tensor>&",
    "Tensor[]": "at::TensorList",
    "Generator?": "const std::optional<at::Generator>&",
    "SymInt?": "std::optional<c10::SymInt>",
    "bool": "bool",
    "float": "double",
    "float?": "std::optional<double>",
    "float[]?": "const std::optional<std::vector<double>>&",
    "int": "int64_t",
    "int?": "std::optional<int64_t>",
    "int[]?": "const std::optional<std::vector<int64_t>>&",
    "str": "std::string_view",
    "str?": "std::optional<std::string_view>",
    "str[]?": "const std::optional<std::vector<std::string>>&",
}
_FIELD_TYPES = {"health": "Health", "metrics": "Metrics", "argument": "double"}


def _comment(text: str, mark: str = "///") -> str:
    return "".join(f"{mark} {line}\n" for line in inspect.cleandoc(text).splitlines())


def _camel(name: str) -> str:
    return "".join(word.title() for word in name.replace("+", "_plus").split("_"))


def _call_of(op: Operator) -> str:
    return _camel(op.name) + ("InPlace" if op.name.endswith("_") else "") + "Call"


def _literal(value: object) -> str:
    return "{}" if value is None else json.dumps(value)


def _bits(flags: Iterable[bool]) -> str:
    return bin(sum(flag << k for k, flag in enumerate(flags)))


def _namespace(name: str, parts: Iterable[str]) -> str:
    return f"namespace {name} {{\n\n" + "\n".join(parts) + f"\n}}  // namespace {name}\n"


def _struct(name: str, members: Iterable[tuple[str, str]], methods: str = "") -> str:
    fields = "".join(f"{_comment(d)}{m};\n" for m, d in members)
    return f"struct {name} {{\n{fields}{methods}}};\n"


def results_header(results: Iterable[Result]) -> str:
    def member(field: Field) -> tuple[str, str]:
        default = "" if field.default is None else f" = {field.default}"
        return f"{_FIELD_TYPES.get(field.kind, 'at::Tensor')} {field.name}{default}", field.doc

    backward = "/// Short for `value.backward()`.\nvoid backward() const { value.backward(); }\n"
    structs = [
        _comment(r.doc) + _struct(r.name, map(member, r.fields), backward if r.is_loss else "")
        for r in results
    ]
    return '#pragma once\n\n#include "rlguard/types.h"\n\n' + _namespace("rlguard", structs)


def _signature(op: Operator, *, defaults: bool) -> str:
    def declared(argument: Argument) -> str:
        kind = argument.cpp.type
        text = f"{kind if kind in ('double', 'int64_t') else f'const {kind}&'} {argument.name}"
        shown = defaults and argument.default is not REQUIRED
        return f"{text} = {_literal(argument.default)}" if shown else text

    options = f"const {op.options_struct}& options" + (" = {}" if defaults else "")
    result = op.result.name if isinstance(op.result, Result) else "at::Tensor"
    return f"{result} {op.name}({', '.join([*map(declared, op.inputs), options])})"


def public_header(family: Family) -> str:
    parts, structs = [], {"GuardOptions"}
    for op in (op for op in family.operators if op.is_public):
        if op.options_struct not in structs:
            structs.add(op.options_struct)
            members = [
                (f"{o.cpp.type} {o.name} = {_literal(o.default)}", o.doc) for o in op.options
            ]
            parts.append(_struct(op.options_struct, members))
        parts.append(f"{_comment(op.doc)}RLGUARD_API {_signature(op, defaults=True)};\n")
    head = f'{_comment(family.doc, "//")}#pragma once\n\n#include "rlguard/results.h"\n\n'
    return head + _namespace("rlguard", parts)


def _parameters(op: Operator) -> str:
    return ", ".join(f"{_TYPES[re.sub(r'[(].*[)]', '', p.type)]} {p.name}" for p in op.parameters)


def _schema(parameter: Parameter) -> str:
    default = "" if parameter.default is REQUIRED else f"={parameter.default!r}"
    return f"{parameter.type} {parameter.name}{default}"


def _description(op: Operator) -> str:
    names, results = [p.name for p in op.parameters], op.results
    tracked = {argument.parameters[-1].name for argument in op.arguments if argument.grad}
    fields = {
        "name": f'"{op.name}"',
        "arguments": f'"{", ".join(map(_schema, op.parameters))}"',
        "returns": f'"{", ".join(f"Tensor {name}" for name in results)}"',
        "results": len(results),
        "health": results.index("health") if "health" in results else -1,
        "policy": names.index("on_nonfinite") if "on_nonfinite" in names else -1,
        "written": _bits("!" in p.type for p in op.parameters),
        "inputs": _bits(name in tracked for name in names),
        "outputs": _bits(op.has_gradient and name in op.differentiable for name in results),
        "saved": _bits(name in op.saved for name in results),
        **{flag: "true" for flag in ("reads_result", "twice", "random") if getattr(op, flag)},
    }
    return ", ".join(f".{name} = {value}" for name, value in fields.items() if value != "0b0")


def calls_header(family: Family) -> str:
    parts = []
    for op in family.operators:
        call = _call_of(op)
        enums = "".join(
            f"enum class {a.name.title()} : uint8_t "
            f"{{{', '.join('k' + _camel(each) for each in a.choices)}}};\n"
            for a in op.arguments
            if a.choices
        )
        members = "".join(f"{a.member}\n" for a in op.arguments if a.member)
        kernels = ["forward", *["backward"] * op.has_gradient]
        twice = f"Tensors differentiable_backward(const {call}& call, UnitGradients unit);\n"
        parts.append(
            f"struct {call} : {op.base} {{\n"
            f"static constexpr Operator kOperator{{{_description(op)}}};\n"
            f"{enums}\n{members}\nvoid read({_parameters(op)});\n}};\n"
            + "".join(f"Tensors {kernel}(const {call}& call);\n" for kernel in kernels)
            + twice * op.twice
        )
        if not op.is_public:
            parts.append(
                f"{_comment(op.doc)}Results<{len(op.results)}> "
                f"call_{op.name.strip('_')}({_parameters(op)});\n"
            )
    base = "loss_job" if any(op.base == "LossCall" for op in family.operators) else "call"
    return f'#pragma once\n\n#include "runtime/{base}.h"\n\n' + _namespace("rlguard::ops", parts)


def _public_function(op: Operator) -> str:
    passed = [a.cpp.passed.format(a.name) for a in op.inputs]
    passed += [o.cpp.passed.format(f"options.{o.name}") for o in op.options]
    call = f"ops::Dispatch<ops::{_call_of(op)}>::call({', '.join(passed)});\n"
    head, first = f"{_signature(op, defaults=False)} {{\n", op.inputs[0].name
    if not op.fields:
        return f"{head}{call}return {first};\n}}\n"

    def taken(name: str) -> str:
        return f"std::move(std::get<{op.results.index(name)}>(results))"

    def value(field: Field) -> str:
        if field.kind in ("metrics", "argument"):
            return "std::move(metrics)" if field.kind == "metrics" else f"options.{field.name}"
        if field.name not in op.results:
            return first
        return f"Health({taken('health')})" if field.kind == "health" else taken(field.name)

    lines = ["Metrics metrics;\n"] if any(f.kind == "metrics" for f in op.fields) else []
    for k, metric in enumerate(op.metrics):
        shown = op.option(metric.option).cpp.is_set if metric.option else ""
        condition = shown and f"if ({shown.format(f'options.{metric.option}')}) "
        lines.append(f'{condition}metrics.emplace("{metric.name}", {taken(f"metric{k}")});\n')
    fields = ", ".join(map(value, op.fields))
    return f"{head}auto results = {call}{''.join(lines)}return {{{fields}}};\n}}\n"


def dispatch_source(family: Family) -> str:
    parts = []
    for op in family.operators:
        # What the base class holds comes first, since the checks of the others may need it.
        reads = [a.read for a in sorted(op.arguments, key=lambda a: bool(a.member))]
        parts.append(f"void {_call_of(op)}::read({_parameters(op)}) {{{' '.join(reads)}}}\n")
        if not op.is_public:
            names = ", ".join(p.name for p in op.parameters)
            parts.append(
                f"Results<{len(op.results)}> call_{op.name.strip('_')}({_parameters(op)}) "
                f"{{return Dispatch<{_call_of(op)}>::call({names});}}\n"
            )
    defined = "".join(f"Dispatch<{_call_of(op)}>::define(library);" for op in family.operators)
    parts.append(f"TORCH_LIBRARY_FRAGMENT(rlguard, library) {{{defined}}}\n")
    public = [_public_function(op) for op in family.operators if op.is_public]
    headers = [f"generated/{family.name}.h", "runtime/dispatch.h"]
    headers += [f"rlguard/{family.name}.h", "runtime/conversions.h"] if public else []
    includes = "".join(f'#include "{header}"\n' for header in headers)
    api = "\n" + _namespace("rlguard", public) if public else ""
    return f"{includes}\n{_namespace('rlguard::ops', parts)}{api}"


def token_loss_kernels(operators: Iterable[Operator]) -> str:
    headers, parts = {"generated/losses.h"}, []
    for op in operators:
        if op.objective is None:
            continue
        header, objective = op.objective
        headers.add(f"rlguard/math/formulas/{header}")
        inputs, params = (
            ", ".join(f"call.{a.name}" for a in arguments if a.member)
            for arguments in (op.inputs, op.options)
        )
        parts.append(
            f"Tensors forward(const {_call_of(op)}& call) {{"
            f"return LossJob(call, {{{inputs}}}).by_token<{objective}>({{{params}}});}}\n"
            f"Tensors backward(const {_call_of(op)}& call) {{return forward(call);}}\n"
        )
    includes = "".join(f'#include "{header}"\n' for header in sorted(headers))
    return f"{includes}\n{_namespace('rlguard::ops', parts)}"


def catalog(headers: Sequence[str]) -> str:
    includes = "".join(f'#include "{header}"\n' for header in headers)
    lists = ", ".join(f"formulas::{header.rpartition('/')[2][:-2]}" for header in headers)
    alias = f"using Catalog = math::Joined<{lists}>;\n"
    return (
        f"// Every formula.\n#pragma once\n\n{includes}\n{_namespace('rlguard::kernels', [alias])}"
    )
