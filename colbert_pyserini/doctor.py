"""Diagnostics for a bug report: the machine, and each stage of a search run on it with a GPU's first-use checks."""

import itertools
import logging
import platform
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from logging.handlers import BufferingHandler

import numpy as np

from colbert_pyserini.config import IndexConfig
from colbert_pyserini.demo import load_docstring_passages
from colbert_pyserini.encoder import load_encoder
from colbert_pyserini.gpu import checks
from colbert_pyserini.gpu.device import describe_gpus, get_cpu_fallback, resolve_device
from colbert_pyserini.indexing.build import build_index
from colbert_pyserini.lucene.jvm import load_java_class, lock_jvm
from colbert_pyserini.search.engine import LocalEngine
from colbert_pyserini.search.index import ColBERTIndex
from colbert_pyserini.search.presets import BM25Searcher, ColBERTSearcher
from colbert_pyserini.search.queries import Query
from colbert_pyserini.store.backend import CPU, ArrayBackend
from colbert_pyserini.store.info import index_info
from colbert_pyserini.store.training import MIN_TRAINING_VECTORS, Compressor, train_codec
from colbert_pyserini.trec.provenance import get_versions
from colbert_pyserini.utils.cpu import get_core_count, get_cpu_features
from colbert_pyserini.utils.files import PathLike

_QUERY = "how do I remove a file"
_TEXT_COUNT, _PASSAGE_COUNT, _CANDIDATE_COUNT, _REPEAT_COUNT = 24, 1_000, 1_000, 5

type StageResult = tuple[str, Callable[[], object] | None]
"""A description of the code path that a stage selected, and a function to time."""


@dataclass
class Finding:
    """One line of the report. `checks` are the log messages of the GPU checks that ran for it."""

    subject: str
    text: str = ""
    milliseconds: float | None = None
    checks: list[str] = field(default_factory=list)
    failed: bool = False


def run_diagnostics(index: PathLike | None, config: IndexConfig) -> Iterator[Finding]:
    """Yield the report, on `index` or on a small temporary one. A failure stops it only if later stages need it."""
    yield Finding("system", platform.platform())
    yield Finding("versions", ", ".join(f"{name} {version}" for name, version in get_versions().items()))
    features = " ".join(get_cpu_features()) or "no known features"
    yield Finding("CPU", f"{platform.machine()}, {get_core_count()} cores, {features}")
    yield _run_stage("GPU", lambda: ("; ".join(describe_gpus()) or "none: there is no NVIDIA driver or device", None))
    yield (java_finding := _run_stage("Java", _check_java))
    with ExitStack() as resources:
        stages = _Stages(resources, index, config, has_java=not java_finding.failed)
        for subject, stage in {
            "device": lambda: (f"{resolve_device(config.engine.device)}, requested as {config.engine.device}", None),
            **({"store": lambda: (f"format {index_info(index).format_version}", None)} if index else {}),
            "encoder": stages.check_encoder,
            "compression": stages.check_compression,
            "index": stages.check_index,
            "BM25": stages.check_bm25,
            "MaxSim": stages.check_maxsim,
            "dense search": stages.check_dense_search,
        }.items():
            yield (finding := _run_stage(subject, stage))
            if finding.failed and subject in ("device", "store", "encoder", "index"):
                return


class _Stages:
    """Each check uses the encoder, sample and index that the earlier ones have set."""

    def __init__(self, resources: ExitStack, path: PathLike | None, config: IndexConfig, *, has_java: bool) -> None:
        self._resources, self._path, self._config, self._has_java = resources, path, config, has_java

    def check_encoder(self) -> StageResult:
        config = self._config
        if self._path:
            encoder = self._open_index(self._path, config).encoder
        else:
            encoder = load_encoder(config.encoder, config.encoder_settings)
        self._encoder, self._query = encoder, Query(_QUERY, encoder.encode_queries([_QUERY])[0])
        self._texts = [passage[1] for passage in itertools.islice(load_docstring_passages(), _TEXT_COUNT)]
        self._sample = encoder.encode_windows(self._texts, "cut")
        description = f"{encoder.checkpoint} on {encoder.device}: {encoder.path}. One query"
        return description, lambda: encoder.encode_queries([_QUERY])

    def check_compression(self) -> StageResult:
        vectors, token_ids, device = self._sample.vectors, self._sample.token_ids, self._encoder.device

        def compress(backend: ArrayBackend, vectors: np.ndarray, token_ids: np.ndarray) -> ArrayBackend:
            codec = train_codec(vectors[::2], token_ids[::2], 16, len(vectors), backend)
            Compressor(codec, backend).compress(vectors, token_ids)
            return backend

        run = partial(compress, CPU, vectors, token_ids)
        if device != "cpu":
            from colbert_pyserini.gpu.compression import GPUCodecRunner

            runner = GPUCodecRunner(device, 16, get_cpu_fallback(self._config.engine.device))
            run = partial(runner.run, compress, vectors, token_ids)
        return f"on {'cpu' if run() is CPU else device}. Training and {len(vectors):,} vectors", run

    def check_index(self) -> StageResult:
        if not self._path:
            # The sample is too small to train a codec on, so its vectors are drawn with replacement.
            directory = self._resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            shape = _PASSAGE_COUNT, MIN_TRAINING_VECTORS // _PASSAGE_COUNT + 1
            vectors = self._sample.vectors[np.random.default_rng(0).integers(len(self._sample.vectors), size=shape)]
            passages = [(str(number), self._texts[number % _TEXT_COUNT]) for number in range(_PASSAGE_COUNT)]
            build_index(passages, directory, encoder=self._encoder, vectors=list(vectors), bm25=self._has_java)
            self._open_index(directory, replace(self._config, encoder=self._encoder))
        return f"{self._path or 'a temporary one'}, of {self._index.store.num_docs:,} passages", None

    def _open_index(self, path: PathLike, config: IndexConfig) -> ColBERTIndex:
        self._index = ColBERTIndex.from_config(path, config)
        self._resources.callback(self._index.close)
        return self._index

    def check_bm25(self) -> StageResult:
        if not self._index.has_bm25:
            return "skipped: there is no Lucene index", None
        searcher = BM25Searcher(self._index)
        return f"Lucene. The top {_CANDIDATE_COUNT:,}", lambda: searcher.search(_QUERY, _CANDIDATE_COUNT)

    def check_maxsim(self) -> StageResult:
        scorer, rows = self._index.scorer, self._index.store.get_live_rows()[:_CANDIDATE_COUNT]

        def score() -> object:
            return list(scorer.score([self._query.require_vectors()], [rows]))

        score()  # The first call may fall back to another kernel.
        requested = f"requested as {self._config.engine.kernel} on {self._index.device}"
        return f"{scorer.name}, {requested}. {len(rows):,} passages", score

    def check_dense_search(self) -> StageResult:
        searcher, engine = ColBERTSearcher(self._index), self._index.engine
        methods = {"on Ray's workers"}
        if isinstance(engine, LocalEngine):
            methods = {
                engine.get_finder(position).name if segment.compressed else "exhaustive"
                for position, segment in enumerate(self._index.store.segments)
            }
        return f"{' and '.join(sorted(methods))}. The top 10", lambda: searcher.search(self._query)


def _check_java() -> StageResult:
    with lock_jvm("Java"):
        return " in ".join(map(load_java_class("java.lang.System").getProperty, ("java.version", "java.home"))), None


def _run_stage(subject: str, stage: Callable[[], StageResult]) -> Finding:
    finding = Finding(subject)
    with _capture_checks(finding.checks):
        try:
            finding.text, run = stage()
            if run:
                finding.milliseconds = 1000 * statistics.median(timeit.repeat(run, number=1, repeat=_REPEAT_COUNT))
        except Exception as error:  # Any failure belongs in the report.
            finding.text, finding.failed = f"{type(error).__name__}: {error}", True
    return finding


@contextmanager
def _capture_checks(messages: list[str]) -> Iterator[None]:
    handler, level, propagate = BufferingHandler(1_000), checks.log.level, checks.log.propagate
    checks.log.addHandler(handler)
    checks.log.setLevel(logging.DEBUG)
    checks.log.propagate = False
    try:
        yield
    finally:
        checks.log.removeHandler(handler)
        checks.log.setLevel(level)
        checks.log.propagate = propagate
        messages += (record.getMessage() for record in handler.buffer)
