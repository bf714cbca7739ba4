"""The Python package in clean environments, by docs/python.md, and what is built on it."""

import zipfile
from pathlib import Path

import pytest
import snippets
import torch
from test_cmake import FEW_KERNELS, OUTPUT, write_trainer

MINOR = ".".join(torch.__version__.split(".")[:2])
# As on a machine that reaches only a package mirror, and has neither library.
NO_SOURCES = {
    "CMAKE_ARGS": f"{FEW_KERNELS} -DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON "
    "-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON",
    "GIT_ALLOW_PROTOCOL": "file",
}


def assert_runs_the_main_job(shell, folder, path):
    (folder / "step.py").write_text(snippets.marked("file: step.py"))
    assert shell("python step.py 2>/dev/null", folder, PATH=path) == snippets.marked(
        "output: step.py"
    )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, shell):
    folder = tmp_path_factory.mktemp("dist")
    shell("./run wheel", snippets.ROOT, CMAKE_ARGS=FEW_KERNELS, DIST=folder)
    assert len(list(folder.glob("*.tar.gz"))) == 1
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def with_wheel(wheel, clean_python, shell):
    path = clean_python()
    shell(f"pip install --no-index {wheel}", wheel.parent, PATH=path)
    return path


def test_the_wheel_is_typed_and_requires_torch_alone(wheel):
    with zipfile.ZipFile(wheel) as files:
        assert "rlguard/py.typed" in files.namelist()
        assert "rlguard/share/doc/rlguard/docs/nan.md" in files.namelist()
        (metadata,) = (
            files.read(name).decode() for name in files.namelist() if name.endswith("/METADATA")
        )
    assert [line for line in metadata.splitlines() if line.startswith("Requires-Dist")] == [
        f"Requires-Dist: torch=={MINOR}.*"
    ]
    assert f"+torch{MINOR}-py3-none-manylinux" in wheel.name


def test_the_wheel_runs_the_main_job_and_the_check(with_wheel, tmp_path, shell):
    assert_runs_the_main_job(shell, tmp_path, with_wheel)
    assert shell("python -m rlguard check", tmp_path, PATH=with_wheel).endswith("\nok\n")


@pytest.mark.slow
def test_the_sdist_builds_in_isolation_for_the_users_torch(wheel, clean_python, tmp_path, shell):
    path, (sdist,) = clean_python(), wheel.parent.glob("*.tar.gz")
    output = shell(snippets.marked("run: pip"), tmp_path, PATH=path, SOURCE=sdist, **NO_SOURCES)
    assert f"rlguard: torch {MINOR} in {Path(path.split(':')[0]).parent}" in output
    assert output.endswith("\nok\n")
    assert_runs_the_main_job(shell, tmp_path, path)


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_an_install_from_git_says_what_it_lacks(
    installer, repository, clean_python, tmp_path, shell
):
    path = clean_python()
    environment = Path(path.split(":")[0]).parent
    command = f"{installer} install --no-deps git+file://{repository}"
    variables = {"PATH": path, "VIRTUAL_ENV": environment, "UV_NO_WRAP": 1, **NO_SOURCES}
    output = shell(command, tmp_path, False, **variables)
    assert f"rlguard: torch {MINOR} in {environment}" in output
    assert "apt-get install libhwy-dev" in " ".join(output.split())


def test_another_torch_is_refused_with_the_command_that_mends_it(with_wheel, tmp_path, shell):
    program = "import torch; torch.__version__ = '9.1.0'; import rlguard"
    refusal = shell(f'python -c "{program}"', tmp_path, False, PATH=with_wheel)
    assert "but this is torch 9.1.0" in refusal
    assert "wheel with +torch9.1 in its name" in refusal
    assert "-m pip install --force-reinstall" in refusal


def test_an_extension_calls_rlguard_and_backpropagates(with_wheel, tmp_path, shell):
    example = snippets.ROOT / "examples/extension/build_and_run.py"
    output = shell(f"python {example}", tmp_path, PATH=with_wheel, TORCH_EXTENSIONS_DIR=tmp_path)
    assert "policy_loss: old_log_probs[1, 2] is nan" in output
    assert output.endswith("finite, nonzero gradient: 23\n")


def test_cmake_finds_the_wheel(with_wheel, tmp_path, shell):
    write_trainer(tmp_path)
    prefix = 'PREFIX=$(python -c "import rlguard; print(rlguard.cmake_prefix_path)")\n'
    assert shell(prefix + snippets.marked("run: trainer"), tmp_path, PATH=with_wheel).endswith(
        OUTPUT
    )


def test_a_loss_of_ones_own_is_guarded(with_wheel, tmp_path, shell):
    checks = snippets.ROOT / "tests/adoption/huber_checks.py"
    example = snippets.ROOT / "examples/custom_loss/build_and_run.py"
    output = shell(
        f"python {checks} {example}", tmp_path, PATH=with_wheel, TORCH_EXTENSIONS_DIR=tmp_path
    )
    assert "huber_loss: targets[0, 2] is nan; 1 of 4 kept positions skipped" in output
    assert output.endswith("\nok\n")
