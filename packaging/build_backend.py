"""scikit-build-core, but an isolated build is for the torch that the user has, not the newest."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_FIND = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def _users_torch() -> str | None:
    """pip hides the packages through the environment, which -E undoes. uv has its own Python."""
    pythons = [Path(sys.executable)]
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        pythons += [Path(os.environ[name], "bin/python")] if name in os.environ else []
    for python in filter(Path.exists, pythons):
        found = subprocess.run([python, "-E", "-c", _FIND], capture_output=True, text=True)
        if found.returncode == 0:
            return found.stdout.strip()
    return None


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    own = [] if _users_torch() else ["torch>=2.10"]
    return [*build.get_requires_for_build_wheel(config_settings), *own]


def build_wheel(*args: Any, **kwargs: Any) -> str:
    if torch := _users_torch():
        # conda-forge keeps the headers in the environment's prefix.
        places = [torch, f"{torch}/../../../..", os.environ.get("CMAKE_PREFIX_PATH", "")]
        os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, places))
    return build.build_wheel(*args, **kwargs)
