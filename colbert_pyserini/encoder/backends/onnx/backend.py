"""Run an exported graph on the CPU with ONNX Runtime."""

import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import override

import numpy as np
import onnxruntime

from colbert_pyserini.encoder.backends.cpu import ThreadedBackend
from colbert_pyserini.encoder.sequences import TokenSequence, Vectors

onnxruntime.disable_telemetry_events()


class OnnxBackend(ThreadedBackend):
    """Keeps a session for each thread count. A graph that is not fused takes one sequence at a time."""

    precision = "fp32"

    def __init__(self, graph_path: Path, threads: int, description: str, *, is_fused: bool) -> None:
        super().__init__(threads)
        self.description, self._graph_path, self._is_fused = description, graph_path, is_fused
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}
        self._sessions_lock = threading.Lock()

    @override
    def get_batch_key(self, sequence: TokenSequence) -> Hashable:
        return (len(sequence.ids), sequence.key_count) if self._is_fused else object()

    @override
    def run_batch(self, batch: Sequence[TokenSequence], threads: int) -> list[Vectors]:
        with self._sessions_lock:
            if threads not in self._sessions:
                self._sessions[threads] = self._create_session(threads)
        inputs = {"ids": np.stack([sequence.ids for sequence in batch]), "attended": np.array([batch[0].key_count])}
        return list(self._sessions[threads].run(None, inputs)[0])

    def _create_session(self, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        if self._is_fused:  # Optimizing it costs startup time, and one rewrite (SkipLayerNorm) is much slower.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Workers spin only between the operators of a run. When it ends they leave the cores to BM25 and MaxSim.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(self._graph_path, options, ["CPUExecutionProvider"])
