"""scikit-build-core, but an isolated build is for the torch that the user has, not the newest."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_FIND = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def _users_python() -> Path:
    is_uvs = "UV" in os.environ and sys.prefix == os.environ.get("VIRTUAL_ENV")
    if not is_uvs or find_spec("torch"):
        return Path(sys.executable)
    # uv builds in an environment of its own, and does not say which one it installs into.
    folders = [Path(folder) for folder in os.get_exec_path()[1:]]
    active = [folder for folder in folders if (folder.parent / "pyvenv.cfg").exists()]
    choices = [*active, Path(os.environ.get("PWD", ""), ".venv/bin"), *folders]
    return next(filter(Path.exists, (x / "python3" for x in choices)), Path(sys.executable))


def _users_torch() -> str | None:
    """pip hides the packages through the environment, which -E undoes."""
    found = subprocess.run([_users_python(), "-E", "-c", _FIND], capture_output=True, text=True)
    return found.stdout.strip() or None


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    own = [] if _users_torch() else ["torch>=2.10"]
    return [*build.get_requires_for_build_wheel(config_settings), *own]


def build_wheel(*args: Any, **kwargs: Any) -> str:
    if torch := _users_torch():
        # conda-forge keeps the headers in the environment's prefix.
        places = [torch, f"{torch}/../../../..", os.environ.get("CMAKE_PREFIX_PATH", "")]
        os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, places))
    return build.build_wheel(*args, **kwargs)
