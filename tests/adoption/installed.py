"""For an interpreter that has rlguard installed; `./run test-torches` names this file."""

import snippets
from test_cmake import OUTPUT, write_trainer

import rlguard


def test_a_cpp_trainer_runs_on_this_torch(tmp_path, shell):
    write_trainer(tmp_path)
    output = shell(snippets.marked("run: trainer"), tmp_path, PREFIX=rlguard.cmake_prefix_path)
    assert output.endswith(OUTPUT)
