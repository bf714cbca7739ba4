"""For an interpreter that has rlguard installed; `./run test-torches` names this file."""

import shutil
import sys
from pathlib import Path

import pytest
import snippets
from test_cmake import OUTPUT, write_trainer
from torch.utils.cpp_extension import include_paths

import rlguard


def test_a_cpp_trainer_runs_on_this_torch(tmp_path, shell):
    write_trainer(tmp_path)
    output = shell(snippets.marked("run: trainer"), tmp_path, PREFIX=rlguard.cmake_prefix_path)
    assert output.endswith(OUTPUT)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_headers_compile_in_the_oldest_standard_that_torch_takes(compiler, tmp_path, shell):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    folders = [Path(x) for x in (*include_paths(), f"{sys.prefix}/include")]
    aten = next(x / "ATen/ATen.h" for x in folders if (x / "ATen/ATen.h").exists())
    standard = 20 if "202002L" in aten.read_text() else 17
    (tmp_path / "all.cpp").write_text("#include <rlguard/rlguard.h>")
    flags = f"-std=c++{standard} -Wall -Wextra -Werror -fsyntax-only -isystem {aten.parents[1]}"
    assert shell(f"{compiler} {flags} -I{rlguard.include_paths()[0]} all.cpp", tmp_path) == ""
