"""Dependencies run one way, and a family has one name in every layer."""

import inspect
import re

import pytest
import torch
from snippets import ROOT

import rlguard
from codegen.__main__ import read_families

# Each may include the lines above it, but not its neighbours.
LAYERS = [
    ["rlguard/math"],
    ["backends/common"],
    ["backends/cpu", "backends/cuda", "rlguard"],
    ["core"],
    ["backends/portable"],
    ["runtime"],
    ["generated"],
    ["ops"],
    ["api"],
    ["explain"],
    ["monitor"],
    ["bindings"],
]
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}


def layer_of(path):
    return max((folder for folder in LEVELS if path.startswith(f"{folder}/")), key=len)


@pytest.mark.parametrize("root", ["include", "src"])
def test_includes_lead_only_to_lower_layers(root):
    files = [p for p in (ROOT / root).rglob("*") if p.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert files
    for file in files:
        own = layer_of(str(file.relative_to(ROOT / root)))
        for mark, path in re.findall(r'^#include (["<])(.*)[">]', file.read_text(), re.MULTILINE):
            if mark == '"':
                other = layer_of(path)
                assert other == own or LEVELS[other] < LEVELS[own], f"{file} includes {path}"
                assert root == "src" or path.startswith("rlguard/"), f"{file} includes {path}"
            elif path.startswith(("ATen/", "c10/", "torch/")):
                assert own == "rlguard" or LEVELS[own] >= LEVELS["core"], f"{file} includes {path}"


def test_a_family_has_one_name():
    families = {family.name for family in read_families()}
    kernels = {path.stem for path in (ROOT / "src/ops").iterdir() if path.suffix != ".h"}
    formulas = {path.stem for path in (ROOT / "include/rlguard/math/formulas").iterdir()}
    assert kernels == families
    assert formulas == families - {"gradients"}  # Its kernels take lists, and run no formula.
    assert all((ROOT / f"include/rlguard/{family}.h").exists() for family in families)


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("scan_tensors", rlguard.scan_tensors),
        ("clip_grad_norm_", rlguard.clip_grad_norm_),
        ("running_stats_update", rlguard.RunningStats.update),
        ("running_stats_normalize", rlguard.RunningStats.normalize),
    ],
)
def test_a_wrapper_that_is_written_by_hand_has_the_declared_defaults(name, wrapper):
    declared = {
        a.name: a.default_value for a in getattr(torch.ops.rlguard, name).default._schema.arguments
    }
    own = {
        p.name: p.default
        for p in inspect.signature(wrapper).parameters.values()
        if p.default is not p.empty
    }
    assert own
    assert own.items() <= declared.items()
