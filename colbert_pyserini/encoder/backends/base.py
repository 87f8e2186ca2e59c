"""The interfaces of a back end and of its provider. Importing a provider loads neither torch nor ONNX Runtime."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from colbert_pyserini.encoder.checkpoint.cache import CachedCheckpoint
from colbert_pyserini.encoder.sequences import TokenBatch, Vectors


class BackendError(Exception):
    """A back end cannot run the checkpoint, so the chain tries the next. The message is a clause with the reason."""


@dataclass(frozen=True)
class BackendRequest:
    """The checkpoint to run, and the user's constraints on how."""

    checkpoint: CachedCheckpoint
    device: str
    """`cpu`, `cuda` or `cuda:N`."""
    precision: str
    threads: int
    allows_cpu: bool
    """False if the user named a GPU, so that falling back to the CPU is an error."""


class EncoderBackend(ABC):
    """A checkpoint's model, ready to run. Threads may share one."""

    device: str
    precision: str
    description: str
    is_gpu = False

    @abstractmethod
    def encode(self, batch: TokenBatch) -> Vectors:
        """Return the unit vectors of the tokens in `batch.token_mask`, concatenated."""


class BackendProvider(ABC):
    """Declares what one back end supports, and opens it."""

    name: str
    precision: str
    is_gpu = False

    def matches(self, request: BackendRequest) -> bool:
        """Return whether `request` permits this device and precision. `fp16` permits the same fallbacks as `auto`."""
        is_device_allowed = request.device != "cpu" if self.is_gpu else request.allows_cpu
        return is_device_allowed and request.precision in ("auto", "fp16", self.precision)

    def find_limitation(self, request: BackendRequest) -> str | None:
        """Return why the hardware or the checkpoint is unsupported, or None if the back end is worth trying."""
        return None

    @abstractmethod
    def open(self, request: BackendRequest, fallback: "BackendProvider | None") -> EncoderBackend:
        """Return the back end, or raise `BackendError` if it fails its check. `fallback` would then be tried next."""
