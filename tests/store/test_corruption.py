"""Truncated, missing and altered files cause an error that names them, and never a crash."""

import json
import re
from contextlib import suppress

import numpy as np
import pytest
from corpora import make_passages
from lifecycle import SMALL_BATCH, copy_index, use_small_chunks

from colbert_pyserini import (
    BM25Searcher,
    ColBERTError,
    ColBERTIndex,
    ColBERTReranker,
    ColBERTSearcher,
    add_passages,
    build_index,
    compact_index,
    delete_passages,
    verify_index,
)
from colbert_pyserini.errors import InvalidIndexError
from colbert_pyserini.store import snapshot
from colbert_pyserini.store.snapshot import Store


@pytest.fixture(scope="module")
def intact_index(tmp_path_factory, tiny_encoder):
    """Two segments, windows, deletions, and enough passages for the dense searcher to use its lists."""
    directory = tmp_path_factory.mktemp("intact")
    passages = make_passages(300, lengths=(8,)) + make_passages(1, prefix="long", lengths=(400,))
    with use_small_chunks():
        build_index(passages, directory, encoder=tiny_encoder)
        add_passages(directory, SMALL_BATCH, encoder=tiny_encoder)
    delete_passages(directory, ["d1"])
    return directory


@pytest.fixture
def directory(intact_index, tmp_path):
    return copy_index(intact_index, tmp_path / "index")


@pytest.fixture
def no_checksums_on_open(monkeypatch):
    """Skip checksums on opening, as for the files of a large index."""
    monkeypatch.setattr(snapshot, "_MAX_BYTES_VERIFIED_ON_OPEN", -1)


def iter_corrupted(files, mutate):
    assert files
    for file in files:
        content = file.read_bytes()
        file.write_bytes(mutate(content))
        yield file
        file.write_bytes(content)


def list_array_files(directory, pattern="*"):
    return [file for file in sorted(directory.glob(f"store/*/{pattern}.bin")) if file.stat().st_size]


def flip_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def expect_error_naming(file):
    return pytest.raises(InvalidIndexError, match=re.escape(str(file)))


def test_verify_names_any_file_with_a_flipped_bit(directory):
    files = [
        *list_array_files(directory),
        *directory.glob("lucene/_*"),
        *directory.glob("lucene/segments_*"),
        directory / "manifest.json",
    ]
    assert verify_index(directory) == len(files)
    for file in iter_corrupted(files, flip_bit):
        with expect_error_naming(file):
            verify_index(directory)


def test_verify_names_every_missing_file(directory, cli):
    for file in list_array_files(directory, "id_table"):
        file.unlink()
    with pytest.raises(SystemExit, match=r"(?s)id_table.bin is corrupt: it is missing.*id_table.bin"):
        cli("verify", "--index", directory)


def test_store_detects_a_flipped_bit_in_a_small_index(directory):
    for file in iter_corrupted(list_array_files(directory), flip_bit):
        with expect_error_naming(file):
            Store(directory)


@pytest.mark.parametrize("mutate", [lambda content: content[:-1], lambda content: b"", lambda content: content * 2])
def test_store_detects_a_wrong_size_or_a_missing_file(directory, no_checksums_on_open, mutate):
    for file in iter_corrupted(list_array_files(directory), mutate):
        with expect_error_naming(file):
            Store(directory)
        file.unlink()
        with expect_error_naming(file):
            Store(directory)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fill", ["random", "ones", "zeros", "large"])
def test_search_on_unverified_corrupt_files_returns_hits_or_a_colbert_error(
    directory, no_checksums_on_open, tiny_encoder, fill
):
    def mutate(content):
        margin = len(content) // 32 * 8  # Both ends stay intact, since they are the cheapest to validate.
        size = len(content) - 2 * margin
        noise = {"ones": b"\xff", "zeros": b"\0", "large": b"\x7f"}.get(fill)
        return (
            content[:margin]
            + (noise * size if noise else np.random.default_rng(0).bytes(size))
            + content[margin + size :]
        )

    rejected = set()
    for file in iter_corrupted(list_array_files(directory), mutate):
        try:
            index = ColBERTIndex(directory, encoder=tiny_encoder, device="cpu")
            for operation in (
                lambda index: ColBERTSearcher(index, candidates=10).search("blue sky"),
                lambda index: ColBERTReranker(index).search("blue sky", filter=["d7", "d150", "few1"]),
                lambda index: ColBERTReranker(index).search("blue sky"),
                lambda index: index.store.decode_passage(150),
            ):
                with suppress(ColBERTError):
                    operation(index)
            index.close()
        except InvalidIndexError:
            rejected.add(file.stem)
    assert rejected == {"id_starts", "passage_starts", "window_starts"}


def test_search_names_the_file_with_an_out_of_range_centroid_number(directory, no_checksums_on_open, tiny_encoder):
    for file in iter_corrupted(list_array_files(directory, "heads"), lambda content: b"\xff" * len(content)):
        with expect_error_naming(file):
            ColBERTSearcher(directory, encoder=tiny_encoder, device="cpu", exhaustive=True).search("sky")


def test_search_rejects_a_truncated_lucene_file(directory, tiny_encoder):
    for _ in iter_corrupted(
        [*directory.glob("lucene/_0*"), *directory.glob("lucene/segments_*")], lambda content: content[:-9]
    ):
        with pytest.raises(InvalidIndexError):
            BM25Searcher(directory).search("sky")


@pytest.mark.parametrize("pattern", ["codes", "deleted", "id_table"])
def test_compact_does_not_copy_corrupt_data_under_a_new_checksum(directory, no_checksums_on_open, pattern):
    for file in iter_corrupted(list_array_files(directory, pattern), flip_bit):
        with expect_error_naming(file):
            compact_index(directory)
    assert compact_index(directory).passages == 303


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"format_version": 99}, "Upgrade"), ({"cut_passages": 1}, "checksum"), ({"segments": 1}, "corrupt")],
)
def test_newer_or_edited_manifest_is_rejected_without_changes(directory, edit, message):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    files = set(directory.rglob("*"))
    for operation in (Store, compact_index):
        with pytest.raises(InvalidIndexError, match=message):
            operation(directory)
    assert set(directory.rglob("*")) == files
