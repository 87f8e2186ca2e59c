"""The provider of the int8 and int16 kernels."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal, override

from colbert_pyserini.encoder.backends.accuracy import Deviation, load_samples
from colbert_pyserini.encoder.backends.base import BackendError, BackendRequest
from colbert_pyserini.encoder.backends.cpu import CPUBackend
from colbert_pyserini.encoder.backends.export import ExportProvider, require_network

if TYPE_CHECKING:
    from colbert_pyserini.encoder.checkpoint.reader import Checkpoint

_PROBE_SCRIPT = """
import pathlib, sys, numpy
from colbert_pyserini.encoder.backends.quantized.backend import QuantizedBackend, TokenSequence
QuantizedBackend(pathlib.Path(sys.argv[1]), 1).encode_sequences([TokenSequence(numpy.zeros(8, "int32"), 8, None)])
"""
_probed_precisions: set[str] = set()


class QuantizedProvider(ExportProvider):
    """Supports the architectures that `read_network` knows, if their sizes fill the kernels' tiles."""

    file_name = "model.npz"
    tolerance = Deviation(scores=0.05, worst_token=0.5)

    def __init__(self, precision: Literal["int8", "int16"]) -> None:
        self.name, self.precision = f"{precision} kernels", precision

    @override
    def find_limitation(self, request: BackendRequest) -> str | None:
        if request.precision == self.precision or self.is_faster_than_fp32():
            return None
        return "this CPU does not have the instructions"

    def is_faster_than_fp32(self) -> bool:
        """Return whether this CPU has suitable instructions. Arm multiplies no more int16 at a time than floats."""
        from colbert_pyserini.encoder.backends.quantized import gemm

        instruction_set = gemm.detect_instruction_set()
        return instruction_set in gemm.X86.values() or (instruction_set == gemm.ARM and self.precision == "int8")

    @override
    def get_cache_key(self) -> str:
        # A check is valid only for the kernels and instructions that it ran on, and a cache may serve several CPUs.
        from colbert_pyserini.encoder.backends.quantized.scheduler import KERNEL_HASH

        return f"{self.precision}-{KERNEL_HASH:08x}"

    @override
    def write_export(self, checkpoint: "Checkpoint", path: Path) -> None:
        from colbert_pyserini.encoder.backends.quantized.writer import supports_network, write_plan

        if not supports_network(network := require_network(checkpoint)):
            raise BackendError("they need layers of a multiple of 64 channels, and heads of 32 or 64")
        queries, passages = load_samples(checkpoint, "calibration")
        item_size = 1 if self.precision == "int8" else 2
        write_plan(network, checkpoint.model, [*queries, *passages], path, item_size)
        if self.precision not in _probed_precisions:
            _probe_in_subprocess(path)
            _probed_precisions.add(self.precision)

    @override
    def load_export(self, path: Path, threads: int) -> CPUBackend:
        from colbert_pyserini.encoder.backends.quantized.backend import QuantizedBackend

        return QuantizedBackend(path, threads)


def _probe_in_subprocess(path: Path) -> None:
    """Raise `BackendError` if the kernels kill a process, as a bug in LLVM or an illegal instruction would."""
    command = [sys.executable, "-c", _PROBE_SCRIPT, str(path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    status = subprocess.run(command, env=environment, capture_output=True, check=False).returncode
    crash_signals = [getattr(signal, name, None) for name in ("SIGILL", "SIGABRT", "SIGSEGV", "SIGFPE", "SIGBUS")]
    if -status in crash_signals or status > 255:  # Windows reports a crash with a status above 255.
        raise BackendError(f"they crashed with exit status {status}")
