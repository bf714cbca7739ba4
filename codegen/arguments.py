"""The kinds of arguments that a declaration can use."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from codegen.model import REQUIRED, Argument, Binding, Parameter

Kinds = Literal["Floating", "Numeric", "Integer"]
LARGEST, LARGEST_FLOAT32 = 1.7976931348623157e308, 3.4028234663852886e38


@dataclass(frozen=True)
class Range:
    """The numbers that an option accepts. NaN never is one."""

    low: float
    high: float = math.inf
    excludes_low: bool = False
    wording: str = ""

    def __str__(self) -> str:
        lower = f"{'greater than' if self.excludes_low else 'at least'} {self.low:g}"
        if self.high == math.inf:
            text = lower
        elif self.high >= LARGEST_FLOAT32:
            text = f"finite and {lower}"
        elif self.excludes_low:
            text = f"{lower} and at most {self.high:g}"
        else:
            text = f"from {self.low:g} to {self.high:g}"
        high = "math::kInfinity" if self.high == math.inf else repr(self.high)
        excludes = str(self.excludes_low).lower()
        return f'{{{self.low!r}, {high}, {excludes}, "{self.wording or text}"}}'


NON_NEGATIVE, FINITE_NON_NEGATIVE, SHARE = Range(0), Range(0, LARGEST), Range(0, 1)


def positive(high: float = math.inf) -> Range:
    return Range(0, high, excludes_low=True)


def plain(
    name: str,
    schema: str,
    cpp: str,
    python: str,
    default: object = REQUIRED,
    *,
    member: str = "",
    checked: str = "",
    doc: str = "",
) -> Argument:
    """One parameter, which a kernel sees as it is unless it is `checked`."""
    optional = schema.endswith("?")
    cpp = f"std::optional<{cpp}>" if optional else cpp
    return Argument(
        name,
        default,
        [Parameter(name, schema, default)],
        Binding(cpp),
        Binding(f"{python} | None", is_set="{} is not None") if optional else Binding(python),
        f"{member or cpp} {name};",
        f"this->{name} = {checked or name};",
        doc,
    )


def tensor(
    name: str,
    kinds: Kinds = "Floating",
    *,
    like: str = "",
    per_token_or_row: str = "",
    logits: bool = False,
    absent: float | None = None,
    or_else: str = "",
    default: object = REQUIRED,
    grad: bool = False,
    written: str = "",
    doc: str = "",
) -> Argument:
    """It may be None with `absent` or `or_else`, and then reads as that number or argument.

    `written` is an alias's letter.
    """
    absent = 0 if or_else else absent
    given = "" if absent is None else f", {absent}"
    checked = f'tensor("{name}", Kinds::k{kinds}, {name}{given})'
    if like:
        checked = f"shaped_like({checked}, this->{like})"
    if per_token_or_row:
        checked = f"per_token_or_row({checked}, this->{per_token_or_row})"
    if logits:
        checked = f"as_logits({checked})"
    if or_else:
        checked = f"{name} && {name}->defined() ? {checked} : this->{or_else}"
    schema = f"Tensor({written}!)" if written else "Tensor" if absent is None else "Tensor?"
    argument = plain(
        name, schema, "at::Tensor", "Tensor", default, member="Input", checked=checked, doc=doc
    )
    return replace(argument, grad=grad)


def unchecked(name: str, *, written: str = "", optional: bool = False) -> Argument:
    """A tensor that the kernel checks."""
    schema = f"Tensor({written}!)" if written else "Tensor?" if optional else "Tensor"
    return plain(name, schema, "at::Tensor", "Tensor")


def tensors(name: str, *, written: str = "") -> Argument:
    schema = f"Tensor({written}!)[]" if written else "Tensor[]"
    argument = plain(name, schema, "std::vector<at::Tensor>", "", member="at::TensorList")
    return replace(argument, python=Binding("Tensor | Sequence[Tensor]", "listed({})"))


def tensor_or_constant(
    name: str, data: str, kinds: Kinds, *, required: bool, grad: bool = False, doc: str = ""
) -> Argument:
    """A number becomes a 0-dim tensor beside `data`."""
    default = REQUIRED if required else None
    given = f"{name}.value_or(at::Tensor())" if required else f"{name}, 0"
    return Argument(
        name,
        default,
        [Parameter(name, "Tensor?", default)],
        Binding("NumberOrTensor", f"ops::as_tensor({{}}, {data})"),
        Binding("Tensor | float" + ("" if required else " | None"), f"as_tensor({{}}, {data})"),
        f"Input {name};",
        f'this->{name} = tensor("{name}", Kinds::k{kinds}, {given});',
        doc,
        grad,
    )


def number(name: str, default: object, accepts: Range | None = None, doc: str = "") -> Argument:
    checked = f'number("{name}", {name}, {accepts})' if accepts else ""
    schema = "float?" if default is None else "float"
    return plain(name, schema, "double", "float", default, checked=checked, doc=doc)


def bound(
    name: str, default: float | None, accepts: Range, doc: str = "", *, needs: str = ""
) -> Argument:
    """A kernel sees infinity for None, and also if the tensor that it `needs` is left out."""
    checked = f'number("{name}", {name}, {accepts}).value_or(math::kInfinity)'
    if needs:
        checked += f"; if (!{needs} || !{needs}->defined()) this->{name} = math::kInfinity"
    return plain(
        name, "float?", "double", "float", default, member="double", checked=checked, doc=doc
    )


def setting(
    name: str,
    default: object,
    accepts: Range | None = None,
    *,
    python: str = "float",
    grad: bool = False,
    doc: str = "",
) -> Argument:
    """A number, or a tensor that is read on the device."""
    checked = f'number("{name}", {name}, {accepts})' if accepts else name
    return Argument(
        name,
        default,
        [Parameter(name, "float?", default), Parameter(f"{name}_tensor", "Tensor?", None)],
        Binding("NumberOrTensor", "{0}.number(), {0}.tensor()"),
        Binding(
            f"{python} | Tensor" + (" | None" if default is None else ""), "*number_or_tensor({})"
        ),
        f"Setting {name};",
        f'this->{name} = {{"{name}", {checked}, {name}_tensor.value_or(at::Tensor())}};',
        doc,
        grad,
    )


def integer(name: str, default: object, doc: str = "") -> Argument:
    return plain(name, "int?" if default is None else "int", "int64_t", "int", default, doc=doc)


def flag(name: str, default: bool, doc: str = "") -> Argument:
    return plain(name, "bool", "bool", "bool", default, doc=doc)


def dim(data: str, default: int | None, doc: str = "") -> Argument:
    """A kernel sees one that is not negative."""
    read = f"this->dim = checked_dim(dim, this->{data});"
    return replace(integer("dim", default, doc), member="std::optional<int64_t> dim;", read=read)


def choice(name: str, default: str, choices: list[str], doc: str = "") -> Argument:
    """A kernel sees the enum of the same name, in which "seq_mean" is kSeqMean."""
    enum, listed = name.title(), ", ".join(f'"{each}"' for each in choices)
    checked = f'{{static_cast<{enum}>(choice("{name}", {name}, {{{listed}}})), {name}}}'
    member = f"Choice<{enum}>"
    argument = plain(
        name, "str", "std::string", "str", default, member=member, checked=checked, doc=doc
    )
    return replace(argument, choices=choices)


def pair(name: str, kind: Literal["float", "int"], doc: str) -> Argument:
    item = "double" if kind == "float" else "int64_t"
    argument = plain(name, f"{kind}[]?", f"std::vector<{item}>", "", None, doc=doc)
    return replace(
        argument,
        cpp=Binding(f"std::optional<std::pair<{item}, {item}>>", "ops::as_list({})"),
        python=Binding(f"tuple[{kind}, {kind}] | None", "as_list({})", "{} is not None"),
    )


def of_base(argument: Argument, cpp: Binding, python: Binding | None = None) -> Argument:
    """One that runtime/call.h holds, in the member with a final underscore."""
    read = f"{argument.name}_ = {argument.name};"
    return replace(argument, member="", read=read, cpp=cpp, python=python or argument.python)


MASK = of_base(plain("mask", "Tensor?", "", "Tensor", None), Binding("Mask"))
OFFSETS = of_base(plain("offsets", "Tensor?", "", "Tensor", None), Binding("Offsets"))
POLICY = of_base(plain("on_nonfinite", "str", "", "OnNonfinite", "guard"), Binding("std::string"))
GENERATOR = plain("generator", "Generator?", "at::Generator", "torch.Generator", None)


def group(doc: str = "Over the positions of all its ranks.") -> Argument:
    return of_base(
        plain("group", "str?", "", "", None, doc=doc),
        Binding("Group", "{}.name()"),
        Binding("ProcessGroup | None", 'group_name("{operation}", {})'),
    )
