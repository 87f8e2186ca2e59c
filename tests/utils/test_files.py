import subprocess
import sys

import pytest

from colbert_pyserini.utils.files import (
    is_directory,
    is_regular_file,
    is_stream,
    list_directory,
    path_exists,
    replace_atomically,
    resolve_path,
)


def test_replace_atomically_keeps_the_old_file_on_failure(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), replace_atomically(tmp_path / "file") as temp_path:
        temp_path.write_text("new")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_replace_atomically_writes_through_redirected_stdout(tmp_path):
    program = (
        "from colbert_pyserini.utils.files import replace_atomically\n"
        "with replace_atomically('/dev/stdout') as path: path.write_text('run')"
    )
    with (tmp_path / "log").open("w+") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
        assert log.read() == "run"


@pytest.mark.parametrize("query", [path_exists, is_directory, is_regular_file, list_directory, resolve_path, is_stream])
def test_file_system_queries_raise_every_error_but_absence(tmp_path, query):
    (tmp_path / "file").touch()
    for absent_path in (tmp_path / "absent", tmp_path / "file" / "child"):
        assert query(absent_path) in (False, [], absent_path)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        query(tmp_path / "loop")
