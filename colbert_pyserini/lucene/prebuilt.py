"""Resolving an index's name or path to its directory, and to Pyserini's BM25 parameters for it."""

import contextlib
import os
import sys
from pathlib import Path

from colbert_pyserini.config import BM25Settings
from colbert_pyserini.errors import InvalidIndexError, SetupError
from colbert_pyserini.lucene.lazy_catalog import install_import_hook
from colbert_pyserini.utils.files import PathLike, is_directory, list_directory, path_exists, resolve_path

_VARIANTS, _DOC2QUERY_VARIANTS = ("", "-slim", "-full"), (".d2q-t5", ".d2q-t5-docvectors")
_TUNED_BM25 = {
    name + suffix: parameters
    for name, suffixes, parameters in (
        ("msmarco-passage", ("",), (0.82, 0.68)),
        ("msmarco-v1-passage", _VARIANTS, (0.82, 0.68)),
        ("msmarco-v1-passage", (*_DOC2QUERY_VARIANTS, "-d2q-t5"), (2.18, 0.86)),
        ("msmarco-v1-doc", _VARIANTS, (4.46, 0.82)),
        ("msmarco-v1-doc", _DOC2QUERY_VARIANTS, (4.68, 0.87)),
        ("msmarco-v1-doc-segmented", _VARIANTS, (2.16, 0.61)),
        ("msmarco-v1-doc-segmented", _DOC2QUERY_VARIANTS, (2.56, 0.59)),
    )
    for suffix in suffixes
}


def get_default_bm25(name_or_path: PathLike) -> tuple[float, float]:
    """Return the k1 and b that Pyserini's command line uses for an index."""
    return _TUNED_BM25.get(os.fspath(name_or_path), (0.9, 0.4))


def resolve_bm25_settings(settings: BM25Settings, name_or_path: PathLike = "", language: str = "en") -> BM25Settings:
    """Return `settings` with unset fields taken from `language` and from Pyserini's defaults for the index."""
    return settings.with_pyserini_defaults(*get_default_bm25(name_or_path)).with_defaults(language=language)


def locate_index(name_or_path: PathLike) -> Path:
    """Return the directory of a Lucene index. Pyserini downloads a prebuilt index, unless it is cached."""
    path = Path(name_or_path).expanduser()
    if is_directory(path):
        return resolve_path(path)
    name = os.fspath(name_or_path)
    if name != path.name or path_exists(path):
        raise InvalidIndexError(f"{name} is not a directory: pass a Lucene index's path or a prebuilt index's name.")
    index_directory = _download_prebuilt_index(name)
    if index_directory is None:
        raise InvalidIndexError(f"{name} is neither a directory nor the name of a prebuilt Pyserini BM25 index.")
    return index_directory


def _download_prebuilt_index(name: str) -> Path | None:
    """Return the directory of the prebuilt index `name`, downloading it unless Pyserini has cached it.

    Returns None if `name` is not in the catalog. Raises SetupError if the catalog or the index cannot be downloaded.
    """
    install_import_hook()
    from pyserini import util

    try:
        if name not in util.TF_INDEX_INFO:
            return None
    except (OSError, ValueError) as error:
        raise make_catalog_error(name, "directory", error) from error
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return Path(util.download_prebuilt_index(name, verbose=False)).resolve()
    except Exception as error:  # Pyserini reports a failed download as anything from AssertionError to URLError.
        raise SetupError(
            f"Pyserini could not download the prebuilt index {name} ({error}). "
            "Check the network, or pass the index's directory."
        ) from error


def make_catalog_error(name: str, path_type: str, cause: Exception) -> SetupError:
    """Return the error for a `name` that is not a local `path_type`, when Pyserini's catalog is unreachable."""
    return SetupError(
        f"{name} is not a local {path_type}, and Pyserini could not download it or its catalog of names from GitHub "
        f"({cause}). Without a network, pass the path of the {path_type}. Pyserini keeps earlier downloads in "
        "~/.cache/pyserini, or in PYSERINI_CACHE."
    )


def locate_external_index(recorded_path: PathLike, fallback: PathLike | None = None) -> Path:
    """Return the directory of the Lucene index that a manifest names, or of `fallback` if that directory is missing."""
    if not Path(recorded_path).is_absolute() or list_directory(Path(recorded_path), "segments_*"):
        return locate_index(recorded_path)
    if fallback is None:
        raise InvalidIndexError(
            f"The Lucene index {recorded_path} no longer exists. If it has moved, pass its new path as "
            "--lucene-index, or record that with `relink --index DIR --lucene-index NEW_PATH`."
        )
    return locate_index(fallback)
