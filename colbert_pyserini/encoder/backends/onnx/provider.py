"""The provider of the two fp32 graphs."""

from pathlib import Path
from typing import TYPE_CHECKING, override

from colbert_pyserini.encoder.backends.accuracy import Deviation
from colbert_pyserini.encoder.backends.cpu import CPUBackend
from colbert_pyserini.encoder.backends.export import ExportProvider, require_network

if TYPE_CHECKING:
    from colbert_pyserini.encoder.checkpoint.reader import Checkpoint


class OnnxProvider(ExportProvider):
    """A fused graph supports the architectures that `read_network` knows. torch's export supports most others."""

    precision = "fp32"
    file_name = "model.onnx"
    tolerance = Deviation(scores=0.002, worst_token=0.002)

    def __init__(self, *, is_fused: bool) -> None:
        self.is_fused = is_fused
        self.name = "a fused fp32 graph in ONNX Runtime" if is_fused else "torch's fp32 export in ONNX Runtime"

    @override
    def get_cache_key(self) -> str:
        return "fused" if self.is_fused else "plain"

    @override
    def write_export(self, checkpoint: "Checkpoint", path: Path) -> None:
        from colbert_pyserini.encoder.backends.onnx.fused_graph import write_fused_graph
        from colbert_pyserini.encoder.backends.onnx.torch_export import write_torch_export

        if self.is_fused:
            write_fused_graph(require_network(checkpoint), path)
        else:
            write_torch_export(checkpoint, path)

    @override
    def load_export(self, path: Path, threads: int) -> CPUBackend:
        from colbert_pyserini.encoder.backends.onnx.backend import OnnxBackend

        return OnnxBackend(path, threads, self.name, is_fused=self.is_fused)
