"""`python -m rlguard check`, and the import under a torch that does not fit."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch

import rlguard
from rlguard import __main__ as command
from rlguard import _build


def test_a_sound_node_passes_and_is_described():
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(
        [sys.executable, "-m", "rlguard", "check"], env=environment, text=True
    )
    assert f"version: {rlguard.__version__}; torch: " in output
    assert "1 thread), " in output
    assert "avx2 kernels" not in output
    assert output.endswith("checks passed\nok\n")


def test_one_wrong_element_fails_the_check(monkeypatch, capsys):
    def faulty_gae(*args, right=rlguard.gae, **options):
        result = right(*args, **options)
        return dataclasses.replace(
            result, value=result.value.put(torch.tensor(9000), torch.tensor(2.001))
        )

    monkeypatch.setattr(rlguard, "gae", faulty_gae)
    assert command.main(["check"]) == 1
    assert "gae: answer 1 is 2.00099993, not 2\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("built_for", "message"),
    [
        ("2.1", "was built for torch 2.1, but this is torch"),
        (None, "does not fit this build of torch"),
    ],
)
def test_a_library_for_another_torch_is_refused_with_the_fix(
    built_for, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(_build, "LIBRARY", tmp_path / "librlguard.so")
    _build.LIBRARY.touch()
    (tmp_path / "rlguard-build.json").write_text(json.dumps({"torch": built_for}))
    with pytest.raises(ImportError, match=f"(?s){message}.*pip install --force-reinstall"):
        _build.load()
