"""torch's export to ONNX, for a model that has no fused graph."""

import io
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import override

import torch

from colbert_pyserini.encoder.checkpoint.model import ColBERTModel
from colbert_pyserini.encoder.checkpoint.modules import suppress_logging
from colbert_pyserini.encoder.checkpoint.reader import Checkpoint


class _SingleSequenceModel(torch.nn.Module):
    """Adapts `model` to the inputs of a fused graph, with a batch size of 1."""

    def __init__(self, model: ColBERTModel) -> None:
        super().__init__()
        self.model = model

    @override
    def forward(self, ids: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        return self.model(ids.long(), (torch.arange(ids.shape[1]) < attended).long()[None])


def write_torch_export(checkpoint: Checkpoint, path: Path) -> None:
    """Export the model. torch raises various errors if no single graph covers every sequence length."""
    example = torch.ones((1, 7), dtype=torch.int32), torch.tensor([5])
    tokens = torch.export.Dim("tokens", max=checkpoint.settings.position_limit)
    # The exporter prints pages of diagnostics.
    with (
        suppress_logging("torch", "torch.onnx", "onnxscript"),
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
    ):
        torch.onnx.export(
            _SingleSequenceModel(checkpoint.model).eval(),
            example,
            path,
            input_names=["ids", "attended"],
            dynamic_shapes=({1: tokens}, None),
            dynamo=True,
            verbose=False,
        )
