"""Create or update .venv/ with uv. Python and Java come from conda-forge if the machine has no suitable ones.

`make setup` runs this under any Python that has pip, so it uses only the standard library.
"""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLERS = ROOT / ".tools" / "installers"
CONDA_PYTHON_PREFIX = ROOT / ".tools" / "python"
UV = INSTALLERS / "bin" / "uv"
VENV = ROOT / ".venv"
UV_VARIABLE_FOR_PIP_OPTION = {"index-url": "UV_DEFAULT_INDEX", "constraint": "UV_CONSTRAINT"}


def get_uv_environment() -> dict[str, str]:
    """Return the environment variables for uv, which does not read pip's mirror or constraints by itself."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pip_options = dict(line.split("=", 1) for line in listing.splitlines())
    environment = {"UV_SYSTEM_CERTS": "1"}
    for section in ("global", "install", ":env:"):
        for option, variable in UV_VARIABLE_FOR_PIP_OPTION.items():
            if f"{section}.{option}" in pip_options:
                environment[variable] = ast.literal_eval(pip_options[f"{section}.{option}"])
    return {**environment, **os.environ}


def run_command(*command: object, **variables: str) -> None:
    """Run `command` in the repository root, with extra environment `variables`. Exit if it fails."""
    arguments = [str(argument) for argument in command]
    if subprocess.call(arguments, cwd=ROOT, env={**get_uv_environment(), **variables}):
        sys.exit(f"Set-up stopped, because this failed: {' '.join(arguments)}")


def find_python(*arguments: object) -> str:
    """Return what `uv python find` prints for `arguments`, or an empty string if it finds no interpreter."""
    command = [str(argument) for argument in (UV, "python", "find", "--no-project", *arguments)]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def install_python(version: str) -> Path:
    """Install Python `version` from conda-forge. uv's own builds come from GitHub, which package mirrors omit."""
    print(f"Installing Python {version} from conda-forge", flush=True)
    run_command(UV, "pip", "install", "--quiet", "--python", sys.executable, "--target", INSTALLERS, "py-rattler")
    program = "import conda_forge, pathlib, sys; conda_forge.install([sys.argv[1]], pathlib.Path(sys.argv[2]))"
    module_path = os.pathsep.join([str(INSTALLERS), str(ROOT / "colbert_pyserini" / "lucene" / "java")])
    run_command(sys.executable, "-c", program, f"python={version}", CONDA_PYTHON_PREFIX, PYTHONPATH=module_path)
    return CONDA_PYTHON_PREFIX


def main() -> None:
    """Install uv, Python, the project and Java."""
    version = (ROOT / ".python-version").read_text().strip()
    pip_install = (sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", INSTALLERS)
    run_command(*pip_install, "uv", PIP_ROOT_USER_ACTION="ignore")
    if not find_python("--show-version", VENV).startswith(f"{version}."):
        python = find_python("--system", version) or install_python(version)
        run_command(UV, "venv", "--quiet", "--clear", "--seed", "--python", python, VENV)
    print("Installing packages: several gigabytes the first time, most of them torch's", flush=True)
    # Without bytecode, importing torch takes several times longer wherever Python may not write its own.
    run_command(UV, "pip", "install", "--compile-bytecode", "--python", VENV, "--editable", ".[dev]")
    run_command(VENV / "bin" / "python", "-m", "colbert_pyserini", "install-java")


if __name__ == "__main__":
    main()
