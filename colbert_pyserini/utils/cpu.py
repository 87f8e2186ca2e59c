"""Detection of the CPU's core count and instruction sets."""

import math
import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

THREADS_VARIABLE = "COLBERT_PYSERINI_THREADS"

_ROOT = Path("/")
_KERNEL_FEATURES = (
    "avx2",
    "fma",
    "f16c",
    "avxvnni",
    "avx512f",
    "avx512bw",
    "avx512vnni",
    "amx-int8",
    "neon",
    "dotprod",
)


def get_core_count() -> int:
    """Return the number of usable cores, given the CPU affinity, cgroup quotas and `THREADS_VARIABLE`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min([cores, *_read_cgroup_quotas()])
    limit = os.environ.get(THREADS_VARIABLE, "")
    return min(cores, int(limit) or cores) if limit.isdecimal() else cores


def _read_cgroup_quotas() -> list[int]:
    """Return the CPU quotas of this process's control groups and their parents, in cores, rounded up.

    A container sees all of its host's cores, and is throttled as soon as its threads have used up the quota.
    """
    quotas = []
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # Version 1, or 2.
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                directory = _ROOT / "sys/fs/cgroup" / controllers / ancestor
                with suppress(OSError, ValueError):  # The group is not mounted here, or its quota is "max".
                    quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                    quotas.append(math.ceil(quota / period))
    return [quota for quota in quotas if quota > 0]


def get_cpu_features() -> list[str]:
    """Return the LLVM names of the host's instruction sets that the kernels can use."""
    return [name for name in _KERNEL_FEATURES if name in _detect_features()]


@cache
def _detect_features() -> set[str]:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return {"neon", "dotprod"} if _has_arm_dot_product() else {"neon"}
    from llvmlite.binding import get_host_cpu_features

    try:
        return {name for name, present in get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot read them on every system.
        return set()


def _has_arm_dot_product() -> bool:
    """Query the operating system, since LLVM omits this feature on Linux and detects none on macOS."""
    with suppress(OSError):
        if platform.system() == "Darwin":
            command = ["/usr/sbin/sysctl", "-n", "hw.optional.arm.FEAT_DotProd"]
            return subprocess.run(command, capture_output=True, check=False).stdout.strip() == b"1"
        return "asimddp" in (_ROOT / "proc/cpuinfo").read_text().split()
    return False
