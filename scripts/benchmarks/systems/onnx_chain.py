"""The fastest chain of other packages: bm25s with Numba, the model in ONNX Runtime, and maxsim-cpu."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from scripts.benchmarks.systems import load_passage_vectors
from scripts.benchmarks.timing import Timing, time_calls, time_warm_calls

BATCH_SIZE = 8


def export_model(checkpoint: str, directory: Path) -> None:
    """Write torch's export, as FastEmbed runs it, and the result of `quantize_dynamic`, as next-plaid runs it."""
    import onnx
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from sentence_transformers import MultiVectorEncoder

    model = MultiVectorEncoder(checkpoint, device="cpu", model_kwargs={"attn_implementation": "eager"}).eval()

    class TokenEncoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.backbone, self.projection = model[0].auto_model, model[1].linear

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            hidden = self.backbone(input_ids=ids, attention_mask=mask).last_hidden_state
            return torch.nn.functional.normalize(self.projection(hidden), dim=-1)

    directory.mkdir()
    example = torch.ones((2, 200), dtype=torch.long), (torch.arange(400).reshape(2, 200) < 390).long()
    axes, path = {name: {0: "batch", 1: "tokens"} for name in ("ids", "mask")}, directory / "fp32.onnx"
    # ONNX Runtime's fusion patterns match the graphs of the tracing exporter.
    torch.onnx.export(TokenEncoder().eval(), example, path, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    options = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
    quantize_dynamic(onnx.load(path), directory / "int8.onnx", **options)


class OnnxRuntimeEncoder:
    """Runs an exported `graph`. `templates` has the tokenizer, and the tokens around a "query" and a "passage"."""

    def __init__(self, graph: Path, templates: dict[str, Any]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        if os.environ.get("OMP_WAIT_POLICY") == "PASSIVE":  # Its threads then sleep between queries.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session, self._templates = onnxruntime.InferenceSession(graph, options), templates
        self._tokenizer = Tokenizer.from_str(templates["tokenizer"])

    def _encode(self, texts: list[str], template: dict[str, Any]) -> list[np.ndarray]:
        capacity = template["length"] - len(template["opening"] + template["closing"])
        expansion_id = template["pad"]
        encodings = (self._tokenizer.encode(template["prompt"] + text, add_special_tokens=False) for text in texts)
        rows = [[*template["opening"], *encoding.ids[:capacity], *template["closing"]] for encoding in encodings]
        ids = np.full(
            (len(rows), max(map(len, rows)) if expansion_id is None else template["length"]), expansion_id or 0
        )
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        outputs = self._session.run(None, {"ids": ids, "mask": mask})[0]
        if expansion_id is not None:
            return list(outputs)
        return [outputs[index, : len(row)][~np.isin(row, template["skip_ids"])] for index, row in enumerate(rows)]

    def encode_query(self, query: str) -> np.ndarray:
        """Return the query's vectors."""
        return self._encode([query], self._templates["query"])[0]

    def encode_passages(self, texts: list[str], passage_length: int) -> list[np.ndarray]:
        """Return each passage's vectors. Texts of similar length share a batch, which reduces padding."""
        order = np.argsort(list(map(len, texts)))
        template = self._templates["passage"] | {"length": passage_length}
        batches = np.split(order, range(BATCH_SIZE, len(texts), BATCH_SIZE))
        outputs = [vectors for batch in batches for vectors in self._encode([texts[at] for at in batch], template)]
        return [outputs[index] for index in np.argsort(order)]


def time_encoding(
    graph: Path, templates: dict[str, Any], queries: list[str], batches: dict[int, list[str]]
) -> list[Timing]:
    """Time single queries, then the first of `batches`, whose key is its passage length."""
    encoder, (passage_length, texts) = OnnxRuntimeEncoder(graph, templates), next(iter(batches.items()))
    return [
        time_warm_calls(encoder.encode_query, queries),
        time_calls(encoder.encode_passages, [texts], [passage_length]),
    ]


def index_texts(texts: list[str], directory: Path) -> None:
    """Write a bm25s index with Anserini's parameters."""
    import bm25s
    import Stemmer

    retriever = bm25s.BM25(k1=0.9, b=0.4)
    retriever.index(bm25s.tokenize(texts, stopwords="en", stemmer=Stemmer.Stemmer("english")))
    retriever.save(directory)


def time_query(graph: Path, templates: dict[str, Any], bm25: Path, vectors: Path, queries: list[str]) -> Timing:
    """Time query text to top 10. Outputs are docids."""
    import bm25s
    import Stemmer
    from maxsim_cpu import maxsim_scores_variable

    retriever, stemmer = bm25s.BM25.load(bm25, backend="numba"), Stemmer.Stemmer("english")
    encoder, passages = OnnxRuntimeEncoder(graph, templates), load_passage_vectors(vectors, np.float32)
    docids = (vectors / "docids.txt").read_text().split()

    def search(query: str) -> list[str]:
        terms = bm25s.tokenize([query], stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)
        rows, scores = retriever.retrieve(terms, k=min(1000, len(docids)), show_progress=False)
        if not (candidates := rows[scores > 0].tolist()):
            return []
        scores = maxsim_scores_variable(encoder.encode_query(query), [passages[row] for row in candidates])
        return [docids[candidates[index]] for index in np.argsort(-scores)[:10]]

    return time_warm_calls(search, queries)
