"""What a declaration consists of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

REQUIRED = object()


@dataclass(frozen=True)
class Parameter:
    """One argument of a schema."""

    name: str
    type: str
    default: object = REQUIRED


@dataclass(frozen=True)
class Binding:
    """An argument in one language. In the two expressions, `{}` stands for it."""

    type: str
    passed: str = "{}"
    is_set: str = "{}"


@dataclass(frozen=True)
class Argument:
    """One argument of the public calls, and the schema's parameters that carry it."""

    name: str
    default: object
    parameters: Sequence[Parameter]
    cpp: Binding
    python: Binding
    member: str  # How a kernel sees it; empty if the base class holds it.
    read: str  # The C++ that checks the parameters and sets that member.
    doc: str = ""
    grad: bool = False  # For its last parameter.
    choices: Sequence[str] = ()


@dataclass(frozen=True)
class Field:
    name: str
    doc: str = ""
    kind: Literal["tensor", "optional", "health", "metrics", "argument"] = "tensor"
    per_token: bool = False  # Jagged inputs make it jagged.
    default: float | None = None  # Of an argument that is handed back.


@dataclass(frozen=True)
class Result:
    name: str
    doc: str
    fields: Sequence[Field]
    is_loss: bool = False  # Then it has `backward`.


@dataclass(frozen=True)
class Metric:
    name: str
    option: str = ""  # It is shown only if this is set.


@dataclass(frozen=True)
class Operator:
    """Its kernels are `forward`, and `backward` if an argument has `grad`, in src/ops."""

    name: str
    doc: str
    inputs: Sequence[Argument]
    options: Sequence[Argument] = ()
    options_struct: str = "GuardOptions"
    # With a tuple of names, its public calls are written by hand.
    result: Result | tuple[str, ...] = ()
    metrics: Sequence[Metric] = ()
    differentiable: Sequence[str] = ("value",)
    saved: Sequence[str] = ()  # What backward sees. Those that are no field are further results.
    base: str = "Call"
    # For a token loss, a header and its objective: then both kernels are generated.
    objective: tuple[str, str] | None = None
    returns_first: bool = False  # It writes its first argument, which is the `value`.
    reads_result: bool = False  # Backward sees `value` in place of the first argument.
    twice: bool = False  # There is a `differentiable_backward`, in ATen operations.
    random: bool = False

    @property
    def arguments(self) -> list[Argument]:
        return [*self.inputs, *self.options]

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for argument in self.arguments for parameter in argument.parameters]

    @property
    def is_public(self) -> bool:
        return isinstance(self.result, Result) or self.returns_first

    @property
    def has_gradient(self) -> bool:
        return any(argument.grad for argument in self.arguments)

    @property
    def fields(self) -> Sequence[Field]:
        return self.result.fields if isinstance(self.result, Result) else ()

    @property
    def results(self) -> list[str]:
        """The schema's, as `forward` gives them: the differentiable ones, the others, the saved."""
        names = [] if isinstance(self.result, Result) else list(self.result)
        for each in self.fields:
            if each.kind == "metrics":
                names += [f"metric{k}" for k in range(len(self.metrics))]
            elif each.kind != "argument" and not (self.returns_first and each.name == "value"):
                names.append(each.name)
        names.sort(key=lambda name: not (self.has_gradient and name in self.differentiable))
        return names + [name for name in self.saved if name not in names]

    def option(self, name: str) -> Argument:
        return next(option for option in self.options if option.name == name)


@dataclass(frozen=True)
class Family:
    name: str
    doc: str
    operators: Sequence[Operator]
