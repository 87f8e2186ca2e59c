"""Without a network, local files work, and a name that needs Pyserini's catalog gets an error that says so."""

import json
import os
import subprocess
import sys

from mock_catalog import OFFLINE_VARIABLE

DESCRIBE_CATALOG = """
import json, sys
import mock_catalog
sys.meta_path[:] = [finder for finder in sys.meta_path if "LazyCatalogFinder" not in repr(finder)]
if sys.argv[1] == "lazy":
    from colbert_pyserini.lucene.lazy_catalog import install_import_hook
    install_import_hook()
from pyserini.prebuilt_index_info import IMPACT_INDEX_INFO
print(json.dumps([len(mock_catalog.requested_urls), dict(IMPACT_INDEX_INFO)]))
"""
OPEN_BY_NAME = """
from colbert_pyserini import read_topics
from colbert_pyserini.errors import SetupError
from colbert_pyserini.lucene import locate_index

for function, name in ((locate_index, "msmarco-v1-passage"), (read_topics, "dl19-passage")):
    try:
        function(name)
    except SetupError as error:
        print(error)
"""


def run_python(*arguments, **variables):
    return subprocess.check_output([sys.executable, "-c", *arguments], env=os.environ | variables, text=True)


def test_import_hook_sends_no_request_and_keeps_every_catalog_entry():
    eager_request_count, expected = json.loads(run_python(DESCRIBE_CATALOG, "eager"))
    lazy_request_count, actual = json.loads(run_python(DESCRIBE_CATALOG, "lazy"))
    assert (eager_request_count, lazy_request_count) == (5, 0)
    assert actual == expected and actual["msmarco-passage-unicoil-d2q"] == actual["msmarco-v1-passage.unicoil"]


def test_prebuilt_names_raise_a_catalog_error_offline():
    index_error, topics_error = run_python(OPEN_BY_NAME, **{OFFLINE_VARIABLE: "1"}).splitlines()
    assert "msmarco-v1-passage is not a local directory" in index_error and "name resolution" in index_error
    assert "dl19-passage is not a local file" in topics_error and "catalog" in topics_error
