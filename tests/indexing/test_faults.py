"""Crashes, full disks and I/O errors. crash_recovery.py adds real kills, a real small disk and every call site."""

import errno
import itertools
import random
import resource
from contextlib import contextmanager

import lifecycle
import pytest
from io_faults import QUERY_FUNCTIONS, check_io_errors

from colbert_pyserini import ColBERTError, add_passages, build_index, sync_index


@pytest.fixture(scope="module")
def reference(tmp_path_factory, tiny_encoder):
    with lifecycle.use_small_chunks():
        yield lifecycle.ReferenceRun(tmp_path_factory.mktemp("lifecycle"), tiny_encoder)


def simulate_crashes(reference, name, root, should_crash):
    """Return copies of the index as a kill would leave it, at the writes that `should_crash` selects."""
    directory, copies = reference.copy_index_before(name, root / "running"), []

    def copy_if_selected(event, path):
        if should_crash(event, path):
            copies.append(lifecycle.copy_index(directory, root / str(len(copies))))

    with lifecycle.watch_writes(directory, copy_if_selected):
        lifecycle.CHANGES[name](directory, reference.encoder)
    return copies


@pytest.mark.parametrize("name", lifecycle.CHANGES)
def test_crash_is_atomic_and_the_same_command_recovers(reference, name, tmp_path):
    rng, writes_since_commit = random.Random(name), []

    def should_crash(event, path):
        if writes_since_commit or (event == "os.rename" and path.endswith("manifest.json")):
            writes_since_commit.append(path)
        return len(writes_since_commit) in (1, 2) or rng.random() < 0.03

    committed = []
    for directory in simulate_crashes(reference, name, tmp_path, should_crash):
        committed.append(reference.is_committed(name, directory))
        reference.assert_recovers(name, directory)
    assert committed == sorted(committed) and not committed[0] and committed[-1]


def test_crash_just_after_a_build_commits_does_not_block_an_addition(reference, tmp_path):
    running = tmp_path / "running"
    directory = simulate_crashes(
        reference, "build", tmp_path, lambda *_: (running / "manifest.json").exists() and not any(tmp_path.glob("0"))
    )[0]
    assert any((directory / "unfinished-build").glob("*.done"))
    assert add_passages(directory, lifecycle.SMALL_BATCH, encoder=reference.encoder).passages == 73
    assert lifecycle.list_orphan_files(directory) == []


def test_writer_removes_orphans_of_a_killed_writer_before_writing(reference, tmp_path):
    (directory,) = simulate_crashes(reference, "compact", tmp_path, lambda event, path: event == "os.rename")
    orphans, orphan_exists = lifecycle.list_orphan_files(directory), []
    with lifecycle.watch_writes(
        directory, lambda _, path: path.endswith(".bin") and "/" in path and orphan_exists.append(orphans[-1].exists())
    ):
        lifecycle.CHANGES["delete"](directory, reference.encoder)
        lifecycle.CHANGES["compact"](directory, reference.encoder)
    assert orphans and orphan_exists[0] is False


@pytest.mark.parametrize("name", lifecycle.CHANGES)
def test_full_disk_at_any_write_changes_nothing(reference, name, tmp_path):
    def needs_space(event, path):
        return event in ("open", "os.mkdir")

    writes = []
    simulate_crashes(reference, name, tmp_path, lambda *write: needs_space(*write) and writes.append(write))
    for allowed_writes in [*random.Random(name).sample(range(1, len(writes) - 1), 2), len(writes) - 1]:
        directory, count = reference.copy_index_before(name, tmp_path / "full"), itertools.count()

        def write(event, path, allowed_writes=allowed_writes, count=count):
            if needs_space(event, path) and next(count) >= allowed_writes:
                raise OSError(errno.ENOSPC, "No space left on device", path)

        with lifecycle.watch_writes(directory, write), pytest.raises(ColBERTError, match="run the same command again"):
            lifecycle.CHANGES[name](directory, reference.encoder)
        assert not reference.is_committed(name, directory)
        reference.assert_recovers(name, directory)


@pytest.mark.parametrize("name", lifecycle.CHANGES)
def test_failed_file_system_call_loses_no_data(reference, name, tmp_path):
    def select_call_sites(call_sites):
        return list(call_sites) if name == "delete" else random.Random(name).sample(list(call_sites), 8)

    index = tmp_path / "index"
    assert check_io_errors(
        reference.root / name, index, lambda: lifecycle.CHANGES[name](index, reference.encoder), select_call_sites
    )


def test_failed_query_of_the_input_directory_neither_deletes_nor_leaks_a_document(tmp_path, tiny_encoder):
    documents, index = tmp_path / "documents", tmp_path / "index"
    (documents / "hr").mkdir(parents=True)
    for name in ("documents/a.md", "documents/hr/b.md", "documents/removed.md", "secret.md"):
        (tmp_path / name).write_text("the sky")
    (documents / "inside.md").symlink_to("a.md")
    (documents / "outside.md").symlink_to("../secret.md")
    build_index(documents, tmp_path / "original", encoder=tiny_encoder)
    (documents / "removed.md").unlink()

    def select_call_sites(call_sites):
        return [(name, stack) for name, stack in call_sites if name in QUERY_FUNCTIONS and "reading.py" in str(stack)]

    assert check_io_errors(
        tmp_path / "original", index, lambda: sync_index(index, documents, encoder=tiny_encoder), select_call_sites
    )


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("name", "size"), [("build", 4_000), ("add", 30_000), ("delete", 100), ("compact", 2_000)])
def test_write_that_exceeds_the_file_size_limit_changes_nothing(reference, name, size, tmp_path):
    """These fail inside SQLite, the arrays' writer and Lucene."""
    directory = reference.copy_index_before(name, tmp_path / "full")
    with pytest.raises(OSError), limit_file_size(size):
        lifecycle.CHANGES[name](directory, reference.encoder)
    assert not reference.is_committed(name, directory)
    reference.assert_recovers(name, directory)
