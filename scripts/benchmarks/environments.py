"""Install each baseline in a virtual environment of its own, and run a system there."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from colbert_pyserini.lucene.java import conda_forge, find_java
from colbert_pyserini.utils.cpu import THREADS_VARIABLE, get_core_count
from scripts.benchmarks.timing import Timing
from scripts.benchmarks.worker import call_in_subprocess
from scripts.benchmarks.workload import CACHE_DIRECTORY
from scripts.setup_environment import UV, get_uv_environment

BASELINE_PYTHON = "python=3.13"  # maxsim-cpu and TACHIOM have no wheels for later versions.
CLI_COMMAND = [str(Path(sys.executable).with_name("colbert-pyserini"))]
THREAD_VARIABLES = THREADS_VARIABLE, "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"
# These force OpenBLAS to use another CPU's kernels, which would slow only some systems.
EXCLUDED_VARIABLES = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
# These mix thread pools, so they are timed with and without spin-waiting, and the faster result counts.
MIXED_THREAD_POOLS = "plaid:time_maxsim", "plaid:time_search", "pyserini_chain:time_query", "onnx_chain:time_query"


@dataclass(frozen=True)
class Environment:
    """A virtual environment. If the system's glibc is older than `min_glibc`, it gets one from conda-forge."""

    name: str
    requirements: tuple[str, ...]
    min_glibc: tuple[int, ...] = ()

    @property
    def directory(self) -> Path:
        return CACHE_DIRECTORY / "environments" / self.name

    @property
    def needs_glibc(self) -> bool:
        library, release = platform.libc_ver()
        return library == "glibc" and tuple(map(int, release.split("."))) < self.min_glibc

    def get_python(self) -> list[str]:
        """Return the command that starts its interpreter, after installing it if it is missing or outdated."""
        stamp, specification = self.directory / "specification.txt", f"{self} {BASELINE_PYTHON}"
        if not stamp.exists() or stamp.read_text() != specification:
            self._install()
            stamp.write_text(specification)
        python = str(self.directory / "bin/python")
        if not self.needs_glibc:
            return [python]
        libraries = next(self.directory.glob("glibc/*/sysroot/lib64"))
        search_path = f"{libraries}:{self.directory / 'glibc/lib'}"
        return [str(next(libraries.glob("ld-linux*"))), "--library-path", search_path, python]

    def _install(self) -> None:
        if not (prefix := self.directory.with_name(BASELINE_PYTHON.replace("=", "-"))).exists():
            conda_forge.install([BASELINE_PYTHON], prefix)
        run_uv("venv", "--quiet", "--clear", "--python", prefix / "bin/python", self.directory)
        requirements = list(self.requirements)
        if self.needs_glibc:
            major, minor = self.min_glibc
            sysroot = f"sysroot_linux-{'aarch64' if platform.machine() == 'aarch64' else '64'}={major}.{minor}"
            conda_forge.install([sysroot, "libgcc", "libstdcxx"], self.directory / "glibc")
            requirements.append(f"--python-platform={platform.machine()}-manylinux_{major}_{minor}")
        run_uv("pip", "install", "--python", self.directory, *requirements)  # It prints the installed versions.


# The chain runs on the same versions as the project.
_PINS = [
    f"{name}=={version(name).partition('+')[0]}"
    for name in ("torch", "pyserini", "sentence-transformers", "onnx", "onnxruntime", "numba")
]
_CHAIN = Environment("chain", ("maxsim-cpu", "bm25s", "PyStemmer", *_PINS))
# colbert-ai needs this transformers, which needs the `torch.jit.script` that later versions of torch removed.
_PLAID_PINS = "transformers==4.49.0", "torch==2.11.0"
ENVIRONMENTS = {
    "pyserini_chain": _CHAIN,
    "onnx_chain": _CHAIN,
    "plaid": Environment("plaid", ("colbert-ai", "faiss-cpu", "ninja", "setuptools", *_PLAID_PINS)),
    "fast_plaid": Environment("fast-plaid", ("fast-plaid",)),
    "tachiom": Environment("tachiom", ("--only-binary=:all:", "tachiom"), min_glibc=(2, 39)),
    "pylate": Environment("pylate", ("pylate",)),
    "evaluators": Environment("evaluators", ("ranx", "ir-measures")),
}
"""By module of `systems`. Any other module runs in the project's environment."""


def run_uv(*arguments: str | Path) -> None:
    """Run uv, from the PATH or as `make setup` installed it."""
    subprocess.run([shutil.which("uv") or UV, *arguments], env=get_uv_environment(), check=True)


def run_system(target: str, thread_count: int | None = None, /, **arguments: Any) -> Any:
    """Call `target`, a "module:function" in `systems`, in a new process in that module's environment."""
    variables, python = _get_variables(thread_count), [sys.executable]
    if environment := ENVIRONMENTS.get(target.partition(":")[0]):
        variables["PATH"] = f"{environment.directory / 'bin'}{os.pathsep}{variables['PATH']}"
        python = environment.get_python()
    (log_path := CACHE_DIRECTORY / "logs" / f"{target}.txt").parent.mkdir(parents=True, exist_ok=True)
    print(f"  Running {target}; output goes to {log_path}", file=sys.stderr)
    with log_path.open("w") as log:
        options: dict[str, Any] = {"python": python, "cwd": log_path.parent, "stdout": log, "stderr": log}
        spinning = call_in_subprocess(f"systems.{target}", arguments, variables, **options)
        if target not in MIXED_THREAD_POOLS:
            return spinning
        variables["OMP_WAIT_POLICY"] = "PASSIVE"
        waiting = call_in_subprocess(f"systems.{target}", arguments, variables, **options)
    if isinstance(spinning, list):
        return list(map(_select_faster, spinning, waiting))
    return _select_faster(spinning, waiting)


def time_command(command: Sequence[object], count: int = 1, warm_up_count: int = 1) -> Timing:
    """Time `command` from a new parent process, so that the peak memory is that of the command alone."""
    arguments = {"command": command, "count": count, "warm_up_count": warm_up_count}
    return call_in_subprocess("timing:time_process", arguments, _get_variables())


def _get_variables(thread_count: int | None = None) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in EXCLUDED_VARIABLES}
    variables |= {"TORCH_EXTENSIONS_DIR": str(CACHE_DIRECTORY / "torch-extensions"), "JAVA_HOME": str(find_java())}
    return variables | dict.fromkeys(THREAD_VARIABLES, str(thread_count or get_core_count()))


def _select_faster(*timings: Timing) -> Timing:
    return min(timings, key=lambda timing: timing.median_ms)
