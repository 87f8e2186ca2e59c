import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import colbert_pyserini
from colbert_pyserini.errors import SetupError
from colbert_pyserini.lucene.java import conda_forge, find_java, install_java, installation
from colbert_pyserini.lucene.java.home import is_supported_java


def create_fake_java(home, version, modules="java.base jdk.incubator.vector"):
    home.mkdir(parents=True)
    (home / "release").write_text(f'JAVA_VERSION="{version}"\r\nMODULES="{modules}"\r\n')
    return home


@pytest.fixture
def machine_without_java(tmp_path, monkeypatch):
    """No Java anywhere, and an environment in `tmp_path`."""
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(installation, "SYSTEM_HOME_PATTERNS", ())
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(installation, "_get_install_directories", lambda: (tmp_path / "packages", tmp_path / "java"))


@pytest.mark.parametrize(
    ("version", "expected"),
    [("1.8.0_402", False), ("17.0.15", False), ("21", True), ("21.0.10", True), ("26-ea", True), ("", False)],
)
def test_is_supported_java_requires_version_21(tmp_path, version, expected):
    assert is_supported_java(create_fake_java(tmp_path / "java", version)) is expected


def test_is_supported_java_rejects_a_trimmed_runtime(tmp_path):
    assert not is_supported_java(create_fake_java(tmp_path / "java", "21", modules="java.base"))


@pytest.mark.parametrize("version", [None, "17.0.15"])
def test_find_java_error_is_one_sentence_with_the_command(machine_without_java, tmp_path, monkeypatch, version):
    if version:
        monkeypatch.setenv("JAVA_HOME", str(create_fake_java(tmp_path / "old", version)))
    with pytest.raises(SetupError, match=r"^[^.\n]*Java 21[^.\n]*`colbert-pyserini install-java`[^.\n]*\.$"):
        find_java()


def test_install_java_downloads_only_when_java_is_missing(machine_without_java, tmp_path, monkeypatch, cli):
    # A second download would fail, since the directory exists.
    monkeypatch.setattr(
        conda_forge, "install", lambda _, prefix: create_fake_java(prefix / installation.CONDA_JAVA_HOME, "21")
    )
    home = tmp_path / "java" / installation.CONDA_JAVA_HOME
    assert str(home) in cli("install-java")
    assert install_java() == find_java() == home


def test_install_java_removes_a_failed_download(machine_without_java, monkeypatch, cli):
    def raise_after_partial_install(_, prefix):
        create_fake_java(prefix / installation.CONDA_JAVA_HOME, "21")
        raise RuntimeError("no route")

    monkeypatch.setattr(conda_forge, "install", raise_after_partial_install)
    with pytest.raises(SystemExit, match=r"no route.*set JAVA_HOME"):
        cli("install-java")
    with pytest.raises(SetupError):
        find_java()


def test_install_java_configures_direct_pyserini_imports(tmp_path):
    venv.create(tmp_path / "new é", symlinks=True)
    libraries = os.pathsep.join([str(Path(colbert_pyserini.__file__).parents[1]), sysconfig.get_path("purelib")])

    def run_python(*arguments, **variables):
        command = [tmp_path / "new é/bin/python", *arguments]
        return subprocess.check_output(command, env={"PYTHONPATH": libraries, **variables}, text=True).strip()

    java_home = find_java()
    run_python("-m", "colbert_pyserini", "install-java", JAVA_HOME=str(java_home))
    print_jvm_home = (
        "from pyserini.pyclass import autoclass; print(autoclass('java.lang.System').getProperty('java.home'))"
    )
    assert java_home.samefile(run_python("-c", print_jvm_home, JAVA_HOME=str(create_fake_java(tmp_path / "old", "17"))))
    catalog_module = "import pyserini.prebuilt_index_info as module; print(type(module.__loader__).__name__)"
    assert run_python("-c", catalog_module) == "_LazyCatalogLoader"
    print_java = "import os, shutil; print(os.environ['JAVA_HOME'], shutil.which('java'))"
    assert run_python("-c", print_java) == f"{java_home} {java_home}/bin/java"
    assert run_python(
        "-c", print_java, JAVA_HOME=str(custom_home := create_fake_java(tmp_path / "custom", "25"))
    ).startswith(str(custom_home))
