"""Cython that only the tests use. Importing this compiles, in place, whatever of it is out of date."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

FOLDER = Path(__file__).parent
PACKAGE = Path(importlib.util.find_spec("gpualloc").origin).parent  # a sanitizer's build cannot always be imported


def is_stale(source):
    library = source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
    inputs = [source, *PACKAGE.rglob("*.pxd"), *PACKAGE.rglob("*.h")]
    return not library.exists() or library.stat().st_mtime < max(path.stat().st_mtime for path in inputs)


def build(sources):
    flags = f"-O0 -g0 -w -I{PACKAGE} -I{PACKAGE / 'include'} {os.environ.get('GPUALLOC_CFLAGS', '')}"
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "--inplace", "--force", *sources]
    command += ["--directive", "freethreading_compatible=True"]
    environment = os.environ | {"CFLAGS": flags, "PYTHONPATH": str(PACKAGE.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ImportError(f"the tests' own Cython did not compile:\n{done.stdout}{done.stderr}")


with open(__file__) as turn:
    fcntl.flock(turn, fcntl.LOCK_EX)  # parallel test processes start together
    if stale := list(filter(is_stale, FOLDER.glob("*.pyx"))):
        build(stale)
