import shutil

import pytest

from colbert_pyserini.errors import IndexBusyError, InvalidIndexError
from colbert_pyserini.lucene import LuceneIndex, list_commit_files, prune_commits, update_index
from colbert_pyserini.records import Passage

RED, GREEN, BLUE = Passage("r", "red apple"), Passage("g", "green pear"), Passage("b", "blue sky")


def read_texts(index):
    return {passage.docid: passage.text for passage in index.iter_passages()}


def list_files(directory):
    return sorted(file.name for file in directory.iterdir() if file.name != "write.lock")


def test_update_index_deletes_before_adding_and_keeps_the_base_commit(tmp_path):
    base = update_index(tmp_path, None, add=[RED, GREEN])
    later = update_index(tmp_path, base, add=[Passage("r", "ripe apple")], delete=["r", "g", "absent"], compact=True)
    assert read_texts(LuceneIndex(tmp_path, later)) == read_texts(LuceneIndex(tmp_path)) == {"r": "ripe apple"}
    assert read_texts(LuceneIndex(tmp_path, base)) == {"r": "red apple", "g": "green pear"}


def test_update_index_commits_without_changes(tmp_path):
    base = update_index(tmp_path, None, add=[RED])
    assert update_index(tmp_path, base) > base


def test_update_index_discards_a_crashed_commit(tmp_path):
    base = update_index(tmp_path, None, add=[RED])
    abandoned = LuceneIndex(tmp_path, update_index(tmp_path, base, add=[GREEN], delete=["r"]))
    (tmp_path / "pending_segments_9").write_bytes(b"partial")
    (tmp_path / "_7.fdt").write_bytes(b"partial")
    index = LuceneIndex(tmp_path, update_index(tmp_path, base, add=[BLUE]))
    assert read_texts(index).keys() == {"r", "b"}
    assert index.commit_id != abandoned.commit_id
    assert set(list_files(tmp_path)) == {
        *list_commit_files(tmp_path, base),
        *list_commit_files(tmp_path, index.generation),
    }


def test_update_index_from_scratch_keeps_the_old_commit(tmp_path):
    old = update_index(tmp_path, None, add=[RED])
    new = update_index(tmp_path, None, add=[GREEN])
    assert [list(read_texts(LuceneIndex(tmp_path, generation))) for generation in (old, new)] == [["r"], ["g"]]


def test_prune_commits_leaves_a_valid_index_and_open_readers_working(tmp_path, open_lucene_searcher):
    first = update_index(tmp_path, None, add=[RED])
    second = update_index(tmp_path, first, add=[GREEN], compact=True)
    third = update_index(tmp_path, second, add=[BLUE], delete=["r"])
    readers = [LuceneIndex(tmp_path, generation) for generation in (first, second, third)]
    (tmp_path / "notes.txt").write_text("unrelated")
    prune_commits(tmp_path, [second])
    assert list_files(tmp_path) == sorted([*list_commit_files(tmp_path, second), "notes.txt"])
    assert (LuceneIndex(tmp_path).generation, LuceneIndex(tmp_path).commit_id) == (second, readers[1].commit_id)
    assert {hit.docid for hit in open_lucene_searcher(tmp_path).search("red green blue")} == {"r", "g"}
    assert [sorted(read_texts(reader)) for reader in readers] == [["r"], ["g", "r"], ["b", "g"]]


def test_missing_commit_raises_and_removes_nothing(tmp_path):
    update_index(tmp_path, None, add=[RED])
    before = list_files(tmp_path)
    for action in (
        lambda directory, number: prune_commits(directory, [number]),
        update_index,
        LuceneIndex,
        list_commit_files,
    ):
        with pytest.raises(InvalidIndexError, match="missing commit 40"):
            action(tmp_path, 40)
    assert list_files(tmp_path) == before


def test_generations_are_parsed_in_base_36(tmp_path):
    generation = None
    for _ in range(11):
        generation = update_index(tmp_path, generation)
        prune_commits(tmp_path, [generation])
    assert (generation, list_files(tmp_path)) == (11, ["segments_b"])


def test_compaction_returns_the_scores_of_a_fresh_build(tmp_path, index_directory, index, corpus, queries):
    shutil.copytree(index_directory, tmp_path / "old")
    assert LuceneIndex(tmp_path / "old").commit_id == index.commit_id
    update_index(tmp_path / "old", index.generation, compact=True)
    update_index(tmp_path / "new", None, add=corpus[::-1])
    compacted, fresh = LuceneIndex(tmp_path / "old"), LuceneIndex(tmp_path / "new")
    assert compacted.contents_id == fresh.contents_id
    assert len({compacted.commit_id, fresh.commit_id, index.commit_id}) == 3
    for query in queries:
        assert compacted.search(query, 50)[1].tolist() == fresh.search(query, 50)[1].tolist()


def test_contents_id_differs_for_collections_of_equal_size(tmp_path):
    for passage in (RED, GREEN):
        update_index(tmp_path / passage.docid, None, add=[passage])
    assert LuceneIndex(tmp_path / "r").contents_id != LuceneIndex(tmp_path / "g").contents_id


def test_update_index_rolls_back_on_failure(tmp_path):
    base = update_index(tmp_path, None, add=[RED])
    before = list_files(tmp_path)

    def yield_then_interrupt():
        yield GREEN
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        update_index(tmp_path, base, add=yield_then_interrupt(), delete=["r"])
    assert list_files(tmp_path) == before
    assert list(read_texts(LuceneIndex(tmp_path, update_index(tmp_path, base)))) == ["r"]


def test_update_index_rejects_a_concurrent_writer(tmp_path):
    base = update_index(tmp_path, None, add=[RED])

    def yield_then_write_concurrently():
        yield GREEN
        with pytest.raises(IndexBusyError):
            update_index(tmp_path, base, add=[BLUE])

    assert list(
        read_texts(LuceneIndex(tmp_path, update_index(tmp_path, base, add=yield_then_write_concurrently())))
    ) == ["r", "g"]


def test_open_rejects_a_directory_without_an_index(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InvalidIndexError, match="not a Lucene index"):
            LuceneIndex(path)
    assert list_files(tmp_path) == []


@pytest.mark.parametrize("corrupt", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_open_detects_any_missing_or_truncated_file(tmp_path, corrupt):
    generation = update_index(tmp_path / "intact", None, add=[RED])
    for name in list_commit_files(tmp_path / "intact", generation):
        copy = shutil.copytree(tmp_path / "intact", tmp_path / name)
        corrupt(copy / name)
        with pytest.raises(InvalidIndexError):
            LuceneIndex(copy, generation)


def test_reading_does_not_modify_the_directory(tmp_path):
    path = tmp_path / "é 😀"
    update_index(path, None, add=[RED])
    (path / "write.lock").unlink()
    path.chmod(0o555)
    # Permissions do not restrict root, so the directory's mtime shows that nothing was created.
    before = path.stat().st_mtime_ns
    assert read_texts(LuceneIndex(path)) == {"r": "red apple"}
    assert path.stat().st_mtime_ns == before
