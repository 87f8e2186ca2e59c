import os
from pathlib import Path

import pytest
from hypothesis import settings
from mock_catalog import install_mock_catalog

from colbert_pyserini.gpu.device import count_gpus

if not count_gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported, which torch may do at any time.

pytest_plugins = ["checkpoints", "clusters", "corpora", "pyserini_indexes", "pytester", "skip_policy"]

install_mock_catalog()
# Its sitecustomize.py does the same in subprocesses.
STARTUP_DIRECTORY = str(Path(__file__).parent / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_DIRECTORY, os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of external collections and reference files."""
    directory = os.environ.get("COLBERT_PYSERINI_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("COLBERT_PYSERINI_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture
def cli(capsys):
    """Run the command line in this process. Returns its stdout; a failure raises SystemExit with the message."""
    from colbert_pyserini.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        return capsys.readouterr().out

    return run
