"""Reads compiled CUDA kernels, and finds the path of clean data through their inner loops."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import networkx as nx

INSTRUCTION = re.compile(
    r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*([\w.]+)([^;]*);", re.MULTILINE
)
USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:\d+ SHARED:(\d+)")
FLOAT64_ARITHMETIC = ("DADD", "DMUL", "DFMA")


@dataclass(frozen=True)
class Instruction:
    address: int
    conditional: bool
    opcode: str
    operands: str

    @property
    def loads_16_bytes(self) -> bool:
        return self.opcode.startswith("LDG") and ".128" in self.opcode

    @property
    def is_local(self) -> bool:
        return self.opcode.startswith(("LDL", "STL"))

    @property
    def is_float64(self) -> bool:
        return self.opcode.startswith(FLOAT64_ARITHMETIC)

    @property
    def is_rare(self) -> bool:
        """A call, or the mark that `mark_rare` leaves."""
        return self.opcode.startswith(("CALL", "PMTRIG")) and not self.conditional


@dataclass(frozen=True)
class Kernel:
    name: str
    symbol: str
    registers: int
    shared_bytes: int


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def kernels_in(binary: Path, architecture: str) -> list[Kernel]:
    found = USAGE.findall(_output("cuobjdump", "-arch", architecture, "-res-usage", binary))
    names = _output("c++filt", "--no-params", *(symbol for symbol, *_ in found)) if found else ""
    short = re.sub(r"rlguard::\w+::|\(anonymous namespace\)::|void ", "", names).splitlines()
    return [
        Kernel(name, symbol, int(registers), int(shared))
        for name, (symbol, registers, shared) in zip(short, found, strict=True)
    ]


def instructions_of(
    binary: Path, architecture: str, kernels: list[Kernel]
) -> dict[Kernel, list[Instruction]]:
    by_symbol = {kernel.symbol: kernel for kernel in kernels}
    text = _output("cuobjdump", "-arch", architecture, "-sass", "-fun", ",".join(by_symbol), binary)
    return {
        by_symbol[function.split(maxsplit=1)[0]]: parse(function)
        for function in text.split("Function : ")[1:]
    }


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), bool(condition), opcode, operands)
        for address, condition, opcode, operands in INSTRUCTION.findall(listing)
    ]


def _flow_graph(code: list[Instruction]) -> nx.DiGraph:
    """Of the instructions' indices. A 16-byte load outweighs any way round it."""
    index = {instruction.address: i for i, instruction in enumerate(code)}
    graph = nx.DiGraph()
    for i, instruction in enumerate(code[:-1]):
        kind = instruction.opcode.partition(".")[0]
        # A lone target, as in BRA 0x10, is the only kind of branch that is always taken.
        always = not instruction.conditional and (kind != "BRA" or "," not in instruction.operands)
        weight = len(code) if instruction.loads_16_bytes else 1
        if kind == "BRA":
            graph.add_edge(i, index[int(instruction.operands.split()[-1], 16)], weight=weight)
        if kind not in ("BRA", "EXIT", "RET") or not always:
            graph.add_edge(i, i + 1, weight=weight)
    return graph


def _loops(graph: nx.DiGraph) -> dict[int, set[int]]:
    """Each natural loop's instructions, by its first."""
    parents = nx.immediate_dominators(graph, 0)
    tree = nx.DiGraph((parent, child) for child, parent in parents.items() if child != parent)
    loops: dict[int, set[int]] = {}
    for last, first in graph.edges:
        if first < last and last in tree and nx.has_path(tree, first, last):
            before = nx.ancestors(nx.restricted_view(graph, [first], []), last)
            loops.setdefault(first, {first}).update(before, [last])
    return loops


def hot_paths(code: list[Instruction]) -> Iterator[list[Instruction]]:
    """The longest way round each innermost loop with 16-byte loads that meets nothing rare.

    It may join branches that no input takes together, so it bounds the work from above.
    """
    graph = _flow_graph(code)
    loops = _loops(graph)
    for first, body in loops.items():
        inner = set().union(*(other for other in loops.values() if other < body))
        usual = nx.DiGraph(graph.subgraph(i for i in body - inner if not code[i].is_rare))
        if first not in usual:
            continue
        again = -1
        usual.add_node(again)
        for last in list(usual.predecessors(first)):
            usual.remove_edge(last, first)
            usual.add_edge(last, again)
        between = nx.descendants(usual, first) & nx.ancestors(usual, again)
        path = [code[i] for i in nx.dag_longest_path(usual.subgraph(between | {first}))]
        if any(instruction.loads_16_bytes for instruction in path):
            yield path
