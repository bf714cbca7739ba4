"""Uses rlguard from outside the checkout, as the docs say. `./run test-installed` runs these."""

import importlib.metadata
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from snippets import ROOT


def run_shell(script, folder, check=True, **variables):
    """Gives all that it printed."""
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("RLGUARD", "PYTHONPATH"))
    }
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (done.returncode == 0) == check, done.stdout[-6000:]
    return done.stdout


@pytest.fixture(scope="session")
def shell():
    return run_shell


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree, apart from it."""
    folder = tmp_path_factory.mktemp("repository")
    run_shell(
        """git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
          tar -C "$ROOT" --null --ignore-failed-read -T - -c | tar -x
        git init -q -b main && git add -A &&
        git -c user.name=test -c user.email=test commit -qm copy""",
        folder,
        ROOT=ROOT,
    )
    return folder


def lend(wanted, site, lent):
    """Links an installed distribution, and all that it requires, into `site`."""
    distribution = importlib.metadata.distribution(wanted.name)
    if (key := (distribution.name, *sorted(wanted.extras))) in lent:
        return
    lent.add(key)
    for top in {path.parts[0] for path in distribution.files or ()} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": e}) for e in {"", *wanted.extras}):
            lend(requirement, site, lent)


@pytest.fixture(scope="session")
def clean_python(tmp_path_factory):
    """Makes an environment with pip, torch and what torch requires, and gives its PATH."""

    def make():
        folder = tmp_path_factory.mktemp("environment")
        venv.create(folder, with_pip=True)
        lend(Requirement("torch"), next(folder.glob("lib/python*/site-packages")), set())
        return f"{folder / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"

    return make
