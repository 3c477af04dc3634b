"""What Triton needs of a host. It builds a small C module at run time, and keeps its kernels on disk."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

from shardline.problems import Problem

OLDEST = (3, 6)
WITHOUT = "`--kernels reference` serves without Triton, more slowly"


def triton_problems(compiles: bool) -> Iterator[Problem]:
    """The interpreter needs only the package."""
    if util.find_spec("triton") is None:
        yield _problem("Triton is not installed", "Install `triton`, which torch's CUDA build brings")
        return
    version = _version_of("triton")
    if version and version < OLDEST:
        yield _problem("Triton {}.{} is too old".format(*version), "Install {}.{} or later".format(*OLDEST))
    if not compiles:
        if version == (3, 6) and _version_of("numpy") >= (2, 4):
            message = "Triton 3.6's interpreter does not work with numpy 2.4 or later"
            yield _problem(message, "Install a later Triton, or `numpy<2.4`")
        return
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        names = " or ".join(f"`{name}`" for name in compilers)
        yield _problem(
            f"Triton needs a C compiler, and there is no {names}", "Install gcc, or name one in `CC`"
        )
    # Debian's own scheme names a folder that never holds the headers.
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        message = f"Triton needs `Python.h`, which is not in `{headers}`"
        yield _problem(message, "Install Python's headers, such as the package `python3-dev`")
    cache = cache_folder()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        message = f"Triton cannot keep its kernels in `{cache}`: {error.strerror}"
        yield _problem(message, "Set `TRITON_CACHE_DIR` to a folder that can be written")


def cache_folder() -> Path:
    home = Path(os.environ.get("TRITON_HOME", "~")).expanduser()
    return Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")


def _version_of(package: str) -> tuple[int, ...]:
    """Empty if it is unknown: nightly builds of torch bring Triton under another name."""
    try:
        return tuple(int(part) for part in metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return ()


def _problem(message: str, hint: str) -> Problem:
    return Problem("kernels", "--kernels", message, f"{hint}; {WITHOUT}")
