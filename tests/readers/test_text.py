import gzip

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.text import read_lines


@pytest.mark.parametrize(("name", "encode"), [("a.txt", bytes), ("a.txt.GZ", gzip.compress)])
def test_read_lines_splits_at_any_line_ending(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode("\ufeffé\r\n\r\n b\t\rc\u2028d\n \n".encode()))
    assert list(read_lines(tmp_path / name)) == ["é\r\n", "\r\n", " b\t\r", "c\u2028d\n", " \n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 5000 + b"caf\xe9\n", "a.txt, line 5001: this is not UTF-8"),
        ("a.txt", "wide".encode("utf-16"), "a.txt, line 1: this is not UTF-8"),
        ("a.gz", gzip.compress(b"line\n" * 100)[:-9], "a.gz, line .*corrupt gzip"),
        ("a.gz", b"plain", "corrupt gzip"),
    ],
    ids=["latin-1", "utf-16", "truncated", "not gzip"],
)
def test_read_lines_reports_the_line_of_invalid_bytes(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_lines(tmp_path / name))


def test_read_lines_names_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone: No such file"):
        list(read_lines(tmp_path / "gone"))
