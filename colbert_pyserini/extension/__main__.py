"""`python -m pyserini.search.colbert`, which runs the `search` command."""

import sys

from colbert_pyserini.cli import main

main(["search", *sys.argv[1:]])
