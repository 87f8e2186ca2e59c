"""The directory of an unfinished change: its plan, and the results that a resumed change reuses.

A result is a directory of arrays. It is valid once its marker file, `NAME.done`, exists.
"""

import logging
import shutil
import uuid
from pathlib import Path

import msgspec
from msgspec.structs import replace

from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.indexing.plan import Plan
from colbert_pyserini.store.arrays import ArrayDirectory, ArrayDirectoryWriter, Arrays, verify_checksum
from colbert_pyserini.utils.files import is_directory, list_directory, path_exists, replace_atomically

log = logging.getLogger(__name__)

_PLAN_FILE, _FINAL_COMMIT_FILE, _MARKER_SUFFIX = "plan.json", "ends_with", ".done"


class ResultMarker(msgspec.Struct):
    """The contents of a marker file."""

    directory: ArrayDirectory = msgspec.field(name="folder")
    cut_passages: int
    precision: str | None = None
    """The precision of the encoder that computed the result, which may have fallen back from the plan's."""


class Workspace:
    """The saved results under `path`, by name. Several processes may write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has_plan(self) -> bool:
        """Return whether a plan has been saved."""
        return path_exists(self.path / _PLAN_FILE)

    def has_results(self) -> bool:
        """Return whether any result has been saved."""
        return bool(self._list_markers())

    def start_or_resume(self, plan: Plan, *, is_precision_auto: bool, overwrite: bool) -> Plan:
        """Return the saved plan if it is equivalent to `plan`. Otherwise delete all results, and save `plan`.

        Raises:
            InputError: Results of another plan exist, either plan is a build, and `overwrite` is false.
        """
        if saved_plan := self._read_plan():
            precision = saved_plan.encoding.precision
            if saved_plan.digest == plan.digest and (is_precision_auto or precision == plan.encoding.precision):
                log.info("Resuming the unfinished work in %s.", self.path)
                # The checkpoint's location may have changed.
                return replace(saved_plan, encoding=replace(plan.encoding, precision=precision))
            difference = "other passages" if saved_plan.input_digest != plan.input_digest else "other settings"
            # An addition replaces an unfinished addition, so that a crash does not block a service that adds.
            if not overwrite and (saved_plan.codewords_digest is None or plan.codewords_digest is None):
                raise InputError(
                    f"{self.path} contains an unfinished build from {difference}. Run the original command to resume "
                    "it, or start again with `index --overwrite`."
                )
            log.warning("Discarding unfinished work on %s.", difference)
        self._remove_markers()
        for directory in filter(is_directory, self.path.iterdir()):
            shutil.rmtree(directory)
        self._write_file(_PLAN_FILE, msgspec.json.encode(plan))
        return plan

    def record_final_commit(self, identity: str) -> None:
        """Record the commit that will complete this work, so that a crash just after it leaves nothing to resume."""
        self._write_file(_FINAL_COMMIT_FILE, identity.encode())

    def is_completed_by(self, identity: str) -> bool:
        """Return whether `identity` is the commit that `record_final_commit` recorded."""
        path = self.path / _FINAL_COMMIT_FILE
        return path_exists(path) and path.read_bytes() == identity.encode()

    def remove(self) -> None:
        """Delete the workspace."""
        self._remove_markers()
        shutil.rmtree(self.path, ignore_errors=True)

    def save(self, name: str, arrays: Arrays, cut_passages: int = 0, precision: str | None = None) -> None:
        """Save `arrays` atomically as the result `name`."""
        # Each attempt has a unique directory, so two workers can save the same result concurrently.
        directory = self.path / f"{name}-{uuid.uuid4().hex[:8]}"
        try:
            writer = ArrayDirectoryWriter(directory)
            writer.append(**arrays)
            marker = ResultMarker(writer.finish(), cut_passages, precision)
        except OSError:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        self._write_file(name + _MARKER_SUFFIX, msgspec.json.encode(marker))

    def has_result(self, name: str) -> bool:
        """Return whether the result `name` exists and matches its checksums."""
        if not path_exists(self.path / (name + _MARKER_SUFFIX)):
            return False
        try:
            for path, file in self.read_marker(name).directory.get_files(self.path).items():
                verify_checksum(path, file.checksum)
        except (FileNotFoundError, InvalidIndexError, ValueError):
            log.warning("The saved result %s is corrupt, and will be recomputed.", name)
            return False
        return True

    def read_marker(self, name: str) -> ResultMarker:
        """Return the marker of the result `name`."""
        return msgspec.json.decode((self.path / (name + _MARKER_SUFFIX)).read_bytes(), type=ResultMarker)

    def load_arrays(self, name: str) -> Arrays:
        """Memory-map the arrays of the result `name`."""
        return self.read_marker(name).directory.open(self.path)

    def _read_plan(self) -> Plan | None:
        """Return the plan of an earlier attempt, if it is readable and has a result."""
        try:
            return msgspec.json.decode((self.path / _PLAN_FILE).read_bytes(), type=Plan) if self.has_results() else None
        except (FileNotFoundError, ValueError):
            return None

    def _write_file(self, name: str, content: bytes) -> None:
        with replace_atomically(self.path / name) as temp_path:
            temp_path.write_bytes(content)

    def _list_markers(self) -> list[Path]:
        return list_directory(self.path, f"*{_MARKER_SUFFIX}")

    def _remove_markers(self) -> None:
        """Delete the markers. Call this before deleting arrays, so that no marker refers to missing files."""
        for path in self._list_markers():
            path.unlink()
