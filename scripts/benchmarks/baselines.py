"""The indexes and exported models of the systems that are compared."""

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec

from colbert_pyserini.encoder.checkpoint.cache import CachedCheckpoint
from scripts.benchmarks.collection import Collection, build_once
from scripts.benchmarks.environments import run_system
from scripts.benchmarks.workload import DEBIAN, Workload

PROJECT = "colbert-pyserini"
DENSE_SYSTEMS = {PROJECT: "project", "TACHIOM": "tachiom", "PLAID": "plaid", "fast-plaid": "fast_plaid"}
"""The module in `systems` of each system that indexes token vectors."""


def get_system_index(collection: Collection, system: str, rebuild: bool = False) -> tuple[Path, dict[str, Any]]:
    """Return a system's index of the collection's vectors, and the figures that were recorded when it was built."""

    def build(directory: Path) -> None:
        arguments: dict[str, Any] = {"vectors": collection.vectors_path}
        if system == PROJECT:
            arguments = {"fp16_index": collection.fp16_path, "passages": collection.passages}
        elif system == "PLAID":
            arguments |= {"checkpoint": collection.checkpoint, "doc_maxlen": collection.replay_encoder.passage_length}
        elif collection.name == DEBIAN and system == "TACHIOM":  # By default it trains its codewords on every vector.
            arguments["pq_sample_size"] = 500_000
        elif collection.name == DEBIAN:  # fast-plaid's build would take most of an hour, for the same type of index.
            arguments["plaid_index"] = get_system_index(collection, "PLAID")[0]
        directory.mkdir()
        timing = run_system(f"{DENSE_SYSTEMS[system]}:time_build", index=directory / "index", **arguments)
        size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / collection.vector_count
        figures = {"Seconds": timing.seconds[0], "Peak MB": timing.peak_megabytes, "Bytes per vector": size}
        (directory / "build.json").write_text(json.dumps(figures))

    if rebuild:
        shutil.rmtree(collection.directory / system, ignore_errors=True)
    directory = build_once(collection.directory / system, build)
    return directory / "index", json.loads((directory / "build.json").read_text())


def get_onnx_model(workload: Workload, checkpoint: str, precision: str) -> dict[str, Any]:
    """Return the `graph` and `templates` arguments of `systems.onnx_chain` for a checkpoint."""
    directory = workload.directory / f"onnx-{Path(checkpoint).name}"
    build_once(directory, lambda path: run_system("onnx_chain:export_model", checkpoint=checkpoint, directory=path))
    cached = CachedCheckpoint(checkpoint, trust_remote_code=False)
    settings = cached.settings
    templates = {
        "tokenizer": cached.load_tokenizer().to_str(),
        "query": msgspec.to_builtins(settings.query) | {"length": settings.query_length, "pad": settings.expansion_id},
        "passage": msgspec.to_builtins(settings.passage) | {"pad": None},
    }
    return {"graph": directory / f"{precision}.onnx", "templates": templates}
