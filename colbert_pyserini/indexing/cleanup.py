"""Removal of files that the manifest does not reference: those of replaced commits and of failed changes."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from colbert_pyserini.errors import ColBERTError
from colbert_pyserini.indexing.workspace import Workspace
from colbert_pyserini.lucene.commits import list_generations, prune_commits
from colbert_pyserini.store.leases import is_leased
from colbert_pyserini.store.manifest import (
    LUCENE_DIRECTORY,
    MANIFEST_FILE,
    STORE_DIRECTORY,
    UNFINISHED_DIRECTORY,
    Manifest,
    read_manifest,
)
from colbert_pyserini.utils.files import list_directory, path_exists

LUCENE_OWNERSHIP_MARKER = f"{STORE_DIRECTORY}/owns_lucene"
"""An empty file, created before the first write to `lucene/`. Without it, that directory may be the user's."""

_ARRAY_DIRECTORY_NAME = re.compile(r"\d{6,}-(\d+|snapshot)")


def list_array_directories(index: Path) -> list[Path]:
    """Return the segment and snapshot directories in `index`, whether or not they are committed."""
    return [path for path in list_directory(index / STORE_DIRECTORY) if _ARRAY_DIRECTORY_NAME.fullmatch(path.name)]


def remove_orphan_files(index: Path) -> None:
    """Delete what no commit, open searcher or resumable change needs. The caller must hold the write lock.

    Errors are ignored: an orphan file is harmless, and the next writer retries.
    """
    with suppress(ColBERTError, OSError):
        manifest = read_manifest(index) if path_exists(index / MANIFEST_FILE) else None
        for temp_path in list_directory(index, f".*.{MANIFEST_FILE}"):
            temp_path.unlink()
        leased_generations = _remove_orphan_arrays(index, manifest)
        with suppress(ColBERTError):
            _remove_orphan_lucene_commits(index, manifest, leased_generations)
        if not manifest and path_exists(index / STORE_DIRECTORY):
            (index / STORE_DIRECTORY).rmdir()
        # The workspace is removed last: with no manifest, it is what identifies the directory as an index.
        workspace = Workspace(index / UNFINISHED_DIRECTORY)
        if not workspace.has_results() or (manifest and workspace.is_completed_by(manifest.identity)):
            workspace.remove()


def _remove_orphan_arrays(index: Path, manifest: Manifest | None) -> list[int]:
    """Delete unreferenced array directories. Return the Lucene generations that open searchers have yet to read."""
    committed_names = {entry.name for entry in (manifest.snapshot, *manifest.segments)} if manifest else set()
    leased_generations = []
    for directory in list_array_directories(index):
        if directory.name in committed_names:
            continue
        if is_leased(directory):
            leased_generations += np.fromfile(directory / "lucene_generation.bin", "<i8").tolist()
        else:
            shutil.rmtree(directory, ignore_errors=True)
    return leased_generations


def _remove_orphan_lucene_commits(index: Path, manifest: Manifest | None, leased_generations: list[int]) -> None:
    directory = index / LUCENE_DIRECTORY
    if manifest and manifest.lucene and manifest.lucene.external is None:
        manifest.lucene.verify_commit_file(directory)
        prune_commits(
            directory, [manifest.lucene.generation, *set(leased_generations) & set(list_generations(directory))]
        )
    elif not leased_generations and path_exists(index / LUCENE_OWNERSHIP_MARKER):
        if path_exists(directory):
            shutil.rmtree(directory)
        (index / LUCENE_OWNERSHIP_MARKER).unlink()
