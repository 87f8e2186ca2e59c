"""Call a function of this package in a new process, possibly under another interpreter."""

import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from scripts.benchmarks import REPOSITORY
from scripts.benchmarks.timing import Timing


def call_in_subprocess(
    target: str,
    arguments: Mapping[str, Any],
    environment: Mapping[str, str],
    python: Sequence[str] = (sys.executable,),
    timeout: float | None = None,
    **popen_options: Any,
) -> Any:
    """Return the result of `target`, a "module:function" in this package, for the keyword `arguments`.

    Raises:
        subprocess.SubprocessError: The process failed, or exceeded `timeout` seconds.
    """
    python_path = os.pathsep.join(filter(None, [str(REPOSITORY), environment.get("PYTHONPATH")]))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(arguments))
        command = [*python, "-m", __name__, target, file.name]
        with subprocess.Popen(command, env={**environment, "PYTHONPATH": python_path}, **popen_options) as process:
            try:
                process.wait(timeout)
            finally:
                process.kill()
                if popen_options.get("start_new_session"):  # Its descendants would disturb later timings.
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, target)
        return pickle.loads(Path(file.name).read_bytes())


def get_peak_megabytes() -> int:
    """Return the peak resident memory of this process or of its largest child."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if (status := Path("/proc/self/status")).exists():  # On Linux, ru_maxrss starts from the parent's size.
        peak = int(status.read_text().partition("VmHWM:")[2].split()[0])
    return round(unit * max(peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1e6)


def main(target: str, path: str) -> None:
    """Call `target` with the arguments pickled at `path`, and replace them with its result."""
    result = pkgutil.resolve_name(f"{__package__}.{target}")(**pickle.loads(Path(path).read_bytes()))
    for item in result if isinstance(result, list) else [result]:
        if isinstance(item, Timing):
            item.peak_megabytes = get_peak_megabytes()
    Path(path).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
