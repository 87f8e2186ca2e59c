"""Launch options and tile sizes that all Triton kernels share."""

import torch
import triton

from colbert_pyserini.errors import SetupError

MIN_DOT_SIZE = 16
"""The smallest dimension that `tl.dot` accepts."""
LAUNCH_OPTIONS = {"enable_fp_fusion": True}
"""Triton 3.9 warns that it will stop fusing multiplications with additions, unless a launch states its choice."""
_INTERPRETED_ROWS = 1_024


def is_interpreted() -> bool:
    """Return whether kernels run in Triton's interpreter."""
    return bool(triton.knobs.runtime.interpret)


def require_triton(device: torch.device) -> None:
    """Raise `SetupError` unless Triton kernels can run on `device`."""
    if device.type != "cuda" and not is_interpreted():
        raise SetupError("Triton needs a GPU, or TRITON_INTERPRET=1 to be tested slowly on a CPU")


def get_rows_per_program(gpu_rows: int) -> int:
    """Return `gpu_rows`, or far more in the interpreter, whose time depends on the number of programs."""
    return _INTERPRETED_ROWS if is_interpreted() else gpu_rows
