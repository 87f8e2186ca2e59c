"""The fallback chain: the first back end that supports the request and agrees with torch is used."""

from colbert_pyserini.encoder.backends.base import BackendError, BackendProvider, BackendRequest, EncoderBackend
from colbert_pyserini.encoder.backends.cpu import TorchProvider
from colbert_pyserini.encoder.backends.gpu.provider import GPUProvider
from colbert_pyserini.encoder.backends.onnx.provider import OnnxProvider
from colbert_pyserini.encoder.backends.quantized.provider import QuantizedProvider
from colbert_pyserini.errors import InputError

PROVIDERS: tuple[BackendProvider, ...] = (
    GPUProvider("packed", "fp16"),
    GPUProvider("padded", "fp16"),
    GPUProvider("packed", "fp32"),
    GPUProvider("padded", "fp32"),
    QuantizedProvider("int8"),
    QuantizedProvider("int16"),
    OnnxProvider(is_fused=True),
    OnnxProvider(is_fused=False),
    TorchProvider(),
)
"""In order of preference."""


def check_precision(precision: str, device: str) -> None:
    """Raise `InputError` unless `precision` is `auto` or that of a provider for `device`."""
    precisions = [provider.precision for provider in PROVIDERS if provider.is_gpu == (device != "cpu")]
    if precision not in (choices := dict.fromkeys(["auto", "fp32", *precisions])):
        raise InputError(f"precision={precision!r} is not supported on {device}. Use {', '.join(choices)}.")


def open_backend(request: BackendRequest) -> EncoderBackend:
    """Open the first back end that works. Its `description` says why each earlier one was skipped.

    Raises:
        InputError: The requested integer precision cannot run this checkpoint accurately.
        SetupError: Every back end fails on the GPU that the user named.
    """
    providers = [provider for provider in PROVIDERS if provider.matches(request)]
    skipped = ""
    for index, provider in enumerate(providers):
        if (reason := provider.find_limitation(request)) is None:
            fallback = next((later for later in providers[index + 1 :] if not later.find_limitation(request)), None)
            try:
                backend = provider.open(request, fallback)
            except BackendError as error:
                reason = str(error)
            else:
                backend.description += skipped
                return backend
        skipped += f"; not {provider.name}: {reason}"
    raise InputError(
        f"{request.checkpoint.name} cannot run accurately with precision={request.precision!r}: {reason}. "
        "Use precision='auto'."
    )
