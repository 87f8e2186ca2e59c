"""Finding Java, and installing it so that Pyserini's own imports find it too."""

import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from colbert_pyserini.errors import SetupError
from colbert_pyserini.lucene import lazy_catalog
from colbert_pyserini.lucene.java import home as java_home
from colbert_pyserini.lucene.java.home import MIN_JAVA_VERSION, is_supported_java
from colbert_pyserini.utils.files import replace_atomically

CONDA_JAVA_HOME = "Library/lib/jvm" if os.name == "nt" else "lib/jvm"
SYSTEM_HOME_PATTERNS = ("usr/lib/jvm/*", "Library/Java/JavaVirtualMachines/*/Contents/Home")


def find_java() -> Path:
    """Return the home directory of the first supported Java. Raises SetupError if there is none."""
    for home in _iter_candidate_homes():
        if is_supported_java(str(home)):
            return home
    raise SetupError(
        f"Pyserini needs Java {MIN_JAVA_VERSION} or newer: run `colbert-pyserini install-java` to install it."
    )


def install_java() -> Path:
    """Download Java unless a supported one exists, make it this Python environment's default, and return its home."""
    site_packages, prefix = _get_install_directories()
    try:
        home = find_java().absolute()
    except SetupError:
        home = _download_java(prefix)
    # Importing pyserini.search starts the JVM and downloads a catalog before this package is imported, and only a
    # .pth file runs earlier.
    _install_startup_hook(site_packages / "_colbert_pyserini_java", java_home, f"fall_back_on({str(home)!a})")
    _install_startup_hook(site_packages / "_colbert_pyserini_catalog", lazy_catalog, "install_import_hook()")
    return home


def _install_startup_hook(stem: Path, module: ModuleType, call: str) -> None:
    """Copy `module` to `stem`.py, and write a `stem`.pth that makes `call` in it at interpreter start-up."""
    with replace_atomically(stem.with_suffix(".py")) as temp_path:
        shutil.copyfile(str(module.__file__), temp_path)
    with replace_atomically(stem.with_suffix(".pth")) as temp_path:
        temp_path.write_text(f"import {stem.name}; {stem.name}.{call}\n", encoding="ascii")


def _iter_candidate_homes() -> Iterator[Path]:
    if configured_home := os.environ.get("JAVA_HOME"):
        yield Path(configured_home)
    for prefix in (_get_install_directories()[1], Path(sys.base_prefix)):
        yield prefix / CONDA_JAVA_HOME
    if executable := shutil.which("java"):
        yield Path(executable).resolve().parent.parent
    for pattern in SYSTEM_HOME_PATTERNS:
        yield from sorted(Path("/").glob(pattern))


def _get_install_directories() -> tuple[Path, Path]:
    """Return the directories for the start-up hooks and for Java: the environment's if writable, else the user's."""
    site_packages, base = sysconfig.get_path("purelib"), sys.prefix
    if site.ENABLE_USER_SITE and not os.access(site_packages, os.W_OK):
        site_packages, base = site.getusersitepackages(), site.getuserbase()
    return Path(site_packages), Path(base) / "share" / "colbert-pyserini" / "java"


def _download_java(prefix: Path) -> Path:
    from colbert_pyserini.lucene.java import conda_forge

    print(f"Downloading Java {MIN_JAVA_VERSION} from conda-forge into {prefix}", file=sys.stderr)
    try:
        conda_forge.install([f"openjdk={MIN_JAVA_VERSION}"], prefix)
    except BaseException as error:
        shutil.rmtree(prefix, ignore_errors=True)  # `find_java` would accept a partial installation.
        if not isinstance(error, Exception):  # py-rattler's errors have no narrower base class.
            raise
        raise SetupError(
            f"Java could not be installed from conda-forge ({str(error).splitlines()[0]}). "
            f"Install Java {MIN_JAVA_VERSION} or newer another way, set JAVA_HOME to it, and run this command again."
        ) from error
    return prefix / CONDA_JAVA_HOME
