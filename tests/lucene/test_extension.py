import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import colbert_pyserini

ROOT = Path(__file__).parents[2]


def test_wheel_contains_the_package_and_the_pyserini_extension(tmp_path):
    package = shutil.copytree(ROOT / "colbert_pyserini", tmp_path / "colbert_pyserini")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = [file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    extension = {"pyserini/search/colbert/__init__.py", "pyserini/search/colbert/__main__.py"}
    assert shipped == {file.relative_to(tmp_path).as_posix() for file in sources} | extension


def test_extension_exports_the_searchers():
    from pyserini.search import colbert

    for name in ("ColBERTEncoder", "ColBERTHybridSearcher", "ColBERTReranker", "ColBERTSearcher"):
        assert getattr(colbert, name) is getattr(colbert_pyserini, name)


def test_extension_module_runs_the_search_command(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["module", "--index", str(tmp_path), "--query", "sky"])
    with pytest.raises(SystemExit, match=f"{tmp_path}.*not a ColBERT index"):
        runpy.run_module("pyserini.search.colbert", run_name="__main__")
