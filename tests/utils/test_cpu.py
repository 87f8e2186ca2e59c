import pytest

from colbert_pyserini.utils import cpu

V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_ROOT", tmp_path)
    monkeypatch.setattr(cpu.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv(cpu.THREADS_VARIABLE, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ("0::/", {"sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"sys/fs/cgroup/pod/cpu.max": "400000 100000", "sys/fs/cgroup/pod/app/cpu.max": "max 1"}, 4),
        ("4:cpu,cpuacct:/docker/id", {f"{V1}/cpu.cfs_quota_us": "200000", f"{V1}/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, 64),
        ("0::/", {}, 64),
    ],
)
def test_core_count_respects_cgroup_quotas(write_system_files, group, files, cores):
    write_system_files({"proc/self/cgroup": group} | files)
    assert cpu.get_core_count() == cores


@pytest.mark.parametrize(("features", "expected"), [("fp asimd asimddp sve", True), ("fp asimd", False)])
def test_arm_dot_product_is_detected_on_linux(write_system_files, monkeypatch, features, expected):
    monkeypatch.setattr(cpu.platform, "system", lambda: "Linux")
    write_system_files({"proc/cpuinfo": f"processor\t: 0\nFeatures\t: {features}"})
    assert cpu._has_arm_dot_product() == expected


@pytest.mark.parametrize(("output", "expected"), [(b"1\n", True), (b"0\n", False), (b"", False)])
def test_arm_dot_product_is_detected_on_macos(monkeypatch, output, expected):
    monkeypatch.setattr(cpu.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(cpu.subprocess, "run", lambda command, **_: cpu.subprocess.CompletedProcess(command, 0, output))
    assert cpu._has_arm_dot_product() == expected
