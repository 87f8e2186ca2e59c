"""The entry point of `python -m colbert_pyserini`."""

from colbert_pyserini.cli import main

main()
