"""Encoding, pooling and compressing one chunk of passages. The same code runs in this process and on Ray."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from colbert_pyserini.config import EncoderSettings
from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.encoder.windows import group_texts
from colbert_pyserini.errors import InputError
from colbert_pyserini.gpu.device import get_cpu_fallback
from colbert_pyserini.indexing.plan import Plan
from colbert_pyserini.indexing.workspace import Workspace
from colbert_pyserini.store.backend import CPU, Array, ArrayBackend
from colbert_pyserini.store.codec import CENTROID_SHIFT
from colbert_pyserini.store.manifest import Pooling
from colbert_pyserini.store.pooling import pool_windows
from colbert_pyserini.store.segment import NO_TOKEN, Segment
from colbert_pyserini.store.snapshot import open_segment
from colbert_pyserini.store.training import Codec, Compressor

if TYPE_CHECKING:
    from colbert_pyserini.gpu.compression import GPUCodecRunner

CODEC_RESULT = "codec"
"""The name of the trained codec in the workspace."""
TASKS_PER_GPU = 3  # Two alternate between tokenizing and encoding, while a third compresses and writes.
_PASSAGES_PER_CPU_STEP = 64
_PASSAGES_PER_GPU_STEP = 4_096  # The GPU encodes one step while the next is tokenized.
_CHARACTERS_PER_PASSAGE = 1_000  # A step has fewer passages if they are longer, to bound its memory.

type ProgressCallback = Callable[[int], object]
"""Receives the number of passages that were finished since the previous call."""


@dataclass(frozen=True)
class Task:
    """A chunk to encode, and to save in the workspace under `name`."""

    name: str
    docids: list[str]
    texts: list[str]
    vectors: Segment | None
    """Precomputed vectors, which replace the encoding of `texts`."""
    compress: bool
    pooling: Pooling | None = None


class EncodedChunk(NamedTuple):
    """The result of a task. `precision` is the encoder's, or None if there was none."""

    segment: Segment
    cut_passages: int
    precision: str | None


class RetainedSample:
    """Chunks of the training sample whose vectors stay on the GPU, so that only their codes reach the host."""

    def __init__(self) -> None:
        self.chunks: dict[str, EncodedChunk] = {}

    def try_add(self, name: str, chunk: EncodedChunk, gpu_runner: "GPUCodecRunner") -> bool:
        """Retain `chunk` if the GPU would still have enough memory to train the codec. Return whether it did."""
        byte_count = sum(other.segment["vectors"].nbytes for other in (chunk, *self.chunks.values()))
        if has_capacity := gpu_runner.can_retain(byte_count):
            self.chunks[name] = chunk
        return has_capacity

    def gather(
        self, names: Sequence[str], indexes: np.ndarray, gpu_runner: "GPUCodecRunner"
    ) -> tuple[Array, np.ndarray]:
        """Return the vectors and token ids at `indexes` in the concatenation of the chunks `names`."""
        segments = [self.chunks[name].segment for name in names]
        vectors = gpu_runner.concatenate([segment["vectors"] for segment in segments], indexes)
        return vectors, np.concatenate([segment["token_ids"] for segment in segments])[indexes]


class Worker:
    """Runs the tasks of `plan`, and saves their results in `workspace`.

    `encoder` is None if the tasks have vectors, or if another process runs them. `settings` are the user's.
    """

    def __init__(
        self, workspace: Workspace, plan: Plan, settings: EncoderSettings, encoder: ColBERTEncoder | None = None
    ) -> None:
        self.workspace, self.plan, self.settings, self.encoder = workspace, plan, settings, encoder
        self.gpu = encoder.device if encoder and encoder.device != "cpu" else None
        self.retained_sample = RetainedSample()
        # One executor for all chunks, because GPU libraries reserve memory for each thread that has used them.
        self.thread_pool = ThreadPoolExecutor(TASKS_PER_GPU, "colbert-indexing")
        # If all tasks encoded concurrently they would finish together, and the GPU would idle while they compress.
        self._encoding_slots, self._codec_lock = threading.Semaphore(TASKS_PER_GPU - 1), threading.Lock()
        self._keeps_vectors_on_gpu = bool(encoder and encoder.keeps_vectors_on_gpu)
        self._compressors: dict[ArrayBackend, Compressor] = {}

    @cached_property
    def codec(self) -> Codec:
        """The trained codec, which must be in the workspace."""
        return Codec.from_arrays(self.workspace.load_arrays(CODEC_RESULT))

    @cached_property
    def gpu_runner(self) -> "GPUCodecRunner":
        """The codec's GPU operations, for a worker that has a GPU."""
        from colbert_pyserini.gpu.compression import GPUCodecRunner  # It loads torch.

        assert self.gpu is not None
        return GPUCodecRunner(self.gpu, self.plan.encoding.code_bytes, get_cpu_fallback(self.settings.device))

    def run_task(self, task: Task, advance: ProgressCallback, retain: bool = False) -> None:
        """Encode `task` and save its result. With `retain`, a chunk of the sample may stay on the GPU instead."""
        if task.vectors is None:
            chunk = self._encode_with_fallback(task, advance)
        else:
            advance(len(task.vectors))
            precision = self.encoder.precision if self.encoder else None
            chunk = EncodedChunk(_pool_segment(task.vectors, task), 0, precision)
        segment = chunk.segment
        if isinstance(segment["vectors"], np.ndarray):
            _check_finite(segment)
        elif not self.gpu_runner.is_finite(segment["vectors"]):
            _check_finite(segment := self._copy_to_host(segment))
        elif not task.compress:
            if retain and self.retained_sample.try_add(task.name, chunk, self.gpu_runner):
                return
            segment = self._copy_to_host(segment)
        segment = self.compress_segment(segment) if task.compress else segment
        self.workspace.save(task.name, segment.arrays, chunk.cut_passages, chunk.precision)

    def load_chunk(self, name: str) -> EncodedChunk:
        """Return the result of the task `name`, from the GPU or from the workspace."""
        if chunk := self.retained_sample.chunks.get(name):
            return chunk
        marker = self.workspace.read_marker(name)
        return EncodedChunk(open_segment(marker.directory, self.workspace.path), marker.cut_passages, marker.precision)

    def save_retained_sample(self) -> None:
        """Move the chunks that are on the GPU to the workspace."""
        while self.retained_sample.chunks:
            name, (segment, cut_passages, precision) = self.retained_sample.chunks.popitem()
            self.workspace.save(name, self._copy_to_host(segment).arrays, cut_passages, precision)

    def run_codec_work[T](
        self, work: Callable[[ArrayBackend, Array, np.ndarray], T], vectors: Array, token_ids: np.ndarray
    ) -> T:
        """Return `work(backend, vectors, token_ids)`, computed on the GPU if possible."""
        with self._codec_lock:
            return self.gpu_runner.run(work, vectors, token_ids) if self.gpu else work(CPU, vectors, token_ids)

    def compress_segment(self, segment: Segment) -> Segment:
        """Return `segment` with codes instead of vectors, and with centroids for token ids that have none."""
        heads, codes, new_centroids = self.run_codec_work(self._compress, segment["vectors"], segment["token_ids"])
        centroid_tokens, trained_count = np.full(len(new_centroids), NO_TOKEN, np.int32), len(self.codec.centroids)
        if self.codec.routers is None:
            has_new_centroid = heads >> CENTROID_SHIFT >= trained_count
            new_indexes = (heads[has_new_centroid] >> CENTROID_SHIFT) - trained_count
            centroid_tokens[new_indexes] = segment["token_ids"][has_new_centroid]
        return segment.with_codes(heads, codes, new_centroids, centroid_tokens=centroid_tokens)

    def _compress(self, backend: ArrayBackend, vectors: Array, token_ids: np.ndarray) -> tuple[np.ndarray, ...]:
        if backend not in self._compressors:
            self._compressors[backend] = Compressor(self.codec, backend)
        return self._compressors[backend].compress(vectors, token_ids)

    def _copy_to_host(self, segment: Segment) -> Segment:
        return Segment({**segment.arrays, "vectors": self.gpu_runner.copy_to_host(segment["vectors"])})

    def _encode_with_fallback(self, task: Task, advance: ProgressCallback) -> EncodedChunk:
        """Encode the texts. If the GPU runs out of memory, retry with the vectors on the host."""
        try:
            return self._encode(task, advance)
        except MemoryError:
            if not (self.encoder and self.encoder.keeps_vectors_on_gpu):
                raise
            self._keeps_vectors_on_gpu = False  # From now on the GPU has one batch's vectors, not a chunk's.
        return self._encode(task, lambda _: None)  # Outside the handler, whose traceback references the tensors.

    def _encode(self, task: Task, advance: ProgressCallback) -> EncodedChunk:
        assert self.encoder is not None
        encoding, steps, cut_passages = self.plan.encoding, [], 0
        on_gpu = self._keeps_vectors_on_gpu and encoding.code_bytes and not task.pooling
        encode = self.encoder.encode_windows_on_gpu if on_gpu else self.encoder.encode_windows
        step_size = _PASSAGES_PER_GPU_STEP if self.gpu else _PASSAGES_PER_CPU_STEP
        with self._encoding_slots:
            for texts in group_texts(task.texts, step_size, step_size * _CHARACTERS_PER_PASSAGE):
                encoded = encode(texts, encoding.long_passages)
                arrays = encoded.window_lengths, encoded.vectors, encoded.token_ids
                lengths, vectors, token_ids = pool_windows(*arrays, task.pooling) if task.pooling else arrays
                vectors = vectors if on_gpu else vectors.astype(np.float16, copy=False)
                steps.append((encoded.window_counts, lengths, token_ids, vectors))
                cut_passages += encoded.truncated_count
                advance(len(encoded.window_counts))
            *columns, vector_parts = zip(*steps, strict=True)
            vectors = self.gpu_runner.concatenate(vector_parts) if on_gpu else np.concatenate(vector_parts)
        window_counts, lengths, token_ids = map(np.concatenate, columns)
        segment = Segment.from_vectors(task.docids, window_counts, lengths, vectors, token_ids)
        return EncodedChunk(segment, cut_passages, self.encoder.precision)


def _pool_segment(segment: Segment, task: Task) -> Segment:
    if not task.pooling:
        return segment
    pooled = pool_windows(np.diff(segment["window_starts"]), segment["vectors"], segment["token_ids"], task.pooling)
    return Segment.from_vectors(task.docids, np.diff(segment["passage_starts"]), *pooled)


def _check_finite(segment: Segment) -> None:
    if docid := segment.find_non_finite_passage():
        raise InputError(
            f"The encoder gave the passage {docid!r} a vector that is not finite (NaN or infinity), so nothing was "
            "committed. Check the checkpoint's weights, try --precision fp32, or remove that passage."
        )


type Runner = Callable[[Worker, Iterable[Task], ProgressCallback], None]
"""Runs tasks, so that `Worker.load_chunk` then finds the result of each, normally in the workspace."""


def run_locally(worker: Worker, tasks: Iterable[Task], advance: ProgressCallback) -> None:
    """Run `tasks` in this process: sequentially on a CPU, and `TASKS_PER_GPU` at a time on a GPU."""
    if not worker.gpu:
        for task in tasks:
            worker.run_task(task, advance)
        return
    futures: set[Future[None]] = set()
    try:
        for task in tasks:
            if len(futures) == TASKS_PER_GPU:
                futures.remove(future := next(as_completed(futures)))
                future.result()
            futures.add(worker.thread_pool.submit(worker.run_task, task, advance, retain=True))
        for future in as_completed(futures):
            future.result()
    finally:
        wait(futures)
