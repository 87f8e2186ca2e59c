import lifecycle
import numpy as np
import pytest
from lifecycle import INITIAL, LARGE_BATCH, SMALL_BATCH

from colbert_pyserini import (
    BM25Searcher,
    ColBERTReranker,
    add_passages,
    build_index,
    delete_passages,
    index_info,
    lucene,
    recompress_index,
    sync_index,
)
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.indexing.worker import Worker
from colbert_pyserini.records import Passage
from colbert_pyserini.store import snapshot
from colbert_pyserini.store.snapshot import Store

LONG = ("long", "the sea is blue " * 70)


def read_vectors(directory):
    store = Store(directory)
    rows = store.get_live_rows()
    return {
        docid: np.concatenate(store.decode_passage(row)) for docid, row in zip(store.docids(rows), rows, strict=True)
    }


@pytest.mark.parametrize("pool_factor", [1, 2])
def test_recompress_from_text_equals_a_new_build(small_index, tmp_path, tiny_encoder, pool_factor):
    options = {"encoder": tiny_encoder, "code_bytes": 8, "pool_factor": pool_factor}
    info = recompress_index(small_index, **options)
    build_index(INITIAL, tmp_path / "fresh", **options)
    assert (
        lifecycle.read_segment_checksums(small_index) == lifecycle.read_segment_checksums(tmp_path / "fresh")
        and lifecycle.list_orphan_files(small_index) == []
    )
    assert recompress_index(small_index, **options) == info


@pytest.mark.parametrize("old_code_bytes", [0, 16])
def test_recompress_preserves_metadata_bm25_and_deletions(
    tmp_path, tiny_encoder, small_chunks, encoded_texts, old_code_bytes
):
    records = {docid: {"id": docid, "text": text, "size": len(text)} for docid, text in [*INITIAL, LONG]}
    build_index(records.values(), tmp_path, encoder=tiny_encoder, code_bytes=old_code_bytes)
    add_passages(tmp_path, LARGE_BATCH, encoder=tiny_encoder)
    delete_passages(tmp_path, ["d20", "new3"])
    records |= {docid: {"id": docid, "text": text} for docid, text in LARGE_BATCH}
    del records["d20"], records["new3"]
    hits = BM25Searcher(tmp_path).search("blue sky sea", 200)
    encoded_texts.clear()

    info = recompress_index(tmp_path, code_bytes=32, encoder=tiny_encoder)

    assert len(encoded_texts) == (len(records) if old_code_bytes else 0)
    assert (info.code_bytes, info.uncompressed_vectors, info.deleted_passages, info.segments) == (32, 0, 0, 1)
    assert BM25Searcher(tmp_path).search("blue sky sea", 200) == hits
    filtered_hits = ColBERTReranker(tmp_path, encoder=tiny_encoder).search("sea", where={"size": len(LONG[1])})
    assert [hit.docid for hit in filtered_hits] == ["long"]
    actual, expected = (
        read_vectors(tmp_path),
        tiny_encoder.encode_passages([record["text"] for record in records.values()]),
    )
    assert actual.keys() == records.keys()
    assert min((actual[docid] * array).sum(axis=1).min() for docid, array in zip(records, expected, strict=True)) > 0.9
    assert sync_index(tmp_path, records.values(), encoder=tiny_encoder) == info


def test_recompress_from_fp16_needs_no_text_or_encoder_and_pools_once(tmp_path, tiny_encoder, small_chunks):
    arrays = tiny_encoder.encode_passages([text for _, text in INITIAL])
    build_index(INITIAL, tmp_path, vectors=arrays, encoder=None, bm25=False, code_bytes=0)
    pooled = recompress_index(tmp_path, pool_factor=2)
    assert pooled.uncompressed_vectors == sum(1 + (len(array) - 1) // 2 for array in arrays)
    with pytest.raises(InputError, match="pooled already, and no text"):
        recompress_index(tmp_path, pool_factor=3)
    info = recompress_index(tmp_path, code_bytes=8)
    assert (info.pool_factor, info.vectors, info.uncompressed_vectors) == (2, pooled.vectors, 0)
    with pytest.raises(InputError, match="only lossy codes of its vectors, and no text"):
        recompress_index(tmp_path, code_bytes=32)
    with pytest.raises(InputError, match="Nothing to change"):
        recompress_index(tmp_path)
    assert index_info(tmp_path) == info and lifecycle.list_orphan_files(tmp_path) == []


@pytest.mark.parametrize("old_code_bytes", [0, 16])
def test_interrupted_recompress_changes_nothing_and_resumes(
    tmp_path, tiny_encoder, small_chunks, monkeypatch, old_code_bytes
):
    build_index(INITIAL, directory := tmp_path / "interrupted", encoder=tiny_encoder, code_bytes=old_code_bytes)
    reference, info, finished_docids, run_task = (
        lifecycle.copy_index(directory, tmp_path / "reference"),
        index_info(directory),
        [],
        Worker.run_task,
    )
    options = {"encoder": tiny_encoder, "code_bytes": 8, "pool_factor": 2}
    recompress_index(reference, **options)

    def run_or_interrupt(self, task, advance):
        if len(finished_docids) >= 40 and not interruptions:
            interruptions.append(task)
            raise KeyboardInterrupt
        finished_docids.extend(task.docids)
        run_task(self, task, advance)

    interruptions = []
    monkeypatch.setattr(Worker, "run_task", run_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        recompress_index(directory, **options)
    assert index_info(directory) == info
    recompress_index(directory, **options)
    assert sorted(finished_docids) == sorted(dict(INITIAL)) and lifecycle.read_segment_checksums(
        directory
    ) == lifecycle.read_segment_checksums(reference)


def test_recompress_encodes_only_the_passages_of_only_run(tmp_path, tiny_encoder, small_chunks):
    (run := tmp_path / "run").write_text("".join(f"q Q0 d{n} {n} {-n} tag\n" for n in range(50)))
    assert not build_index(INITIAL, tmp_path / "index", encoder=tiny_encoder, only_run=run).uncompressed_vectors
    assert recompress_index(tmp_path / "index", code_bytes=0, encoder=tiny_encoder).passages == 50


def test_recompress_reads_external_lucene_only_if_its_text_was_encoded(tmp_path, tiny_encoder, small_chunks):
    lucene.update_index(external_lucene := tmp_path / "external", None, add=[Passage(*item) for item in INITIAL])
    files = {path: path.read_bytes() for path in external_lucene.iterdir()}
    build_index(None, tmp_path / "index", encoder=tiny_encoder, lucene_index=external_lucene)
    info = recompress_index(tmp_path / "index", code_bytes=8, encoder=tiny_encoder)
    assert (info.code_bytes, info.lucene) == (8, str(external_lucene))
    assert lifecycle.read_state(tmp_path / "index", tiny_encoder)[1] == dict(INITIAL)
    assert {path: path.read_bytes() for path in external_lucene.iterdir()} == files
    build_index(
        [*INITIAL[:-1], ("d69", "other text")], tmp_path / "other", encoder=tiny_encoder, lucene_index=external_lucene
    )
    with pytest.raises(InputError, match=r"'d69' .* is not the one that was encoded"):
        recompress_index(tmp_path / "other", code_bytes=8, encoder=tiny_encoder)


def test_recompress_rejects_corrupt_vectors(tmp_path, tiny_encoder, monkeypatch):
    build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, bm25=False)
    (path,) = tmp_path.glob("store/*/vectors.bin")
    path.write_bytes(bytes(path.stat().st_size))
    monkeypatch.setattr(snapshot, "_MAX_BYTES_VERIFIED_ON_OPEN", 0)
    with pytest.raises(InvalidIndexError, match=r"vectors\.bin is corrupt"):
        recompress_index(tmp_path, pool_factor=2)


def test_recompress_of_an_empty_index_applies_to_later_additions(tmp_path, tiny_encoder):
    build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, bm25=False)
    delete_passages(tmp_path, dict(SMALL_BATCH))
    assert recompress_index(tmp_path, pool_factor=2).pool_factor == 2
    assert add_passages(tmp_path, SMALL_BATCH[:1], encoder=tiny_encoder).vectors == 7


def test_cli_reports_that_a_small_index_stays_in_fp16(cli, tmp_path, tiny_encoder):
    build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, bm25=False)
    assert "stay in fp16, not in codes of 8 bytes" in cli("recompress", "--index", tmp_path, "--code-bytes", 8)
    assert "too few" not in cli("recompress", "--index", tmp_path, "--code-bytes", 0)
