import pytest

from looplm.util import machine

JOB = "0::/slurm/job_7/step_0\n"
OLD_DOCKER = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n"  # whose own group is the root


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def confine(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")

    return confine


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        (JOB, {"slurm/job_7/cpu.max": "300000 100000\n", "slurm/job_8/cpu.max": "100000 100000\n"}, 3),
        (OLD_DOCKER, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        (OLD_DOCKER, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_quota_limits_the_cores(confine, monkeypatch, membership, files, cores):
    confine(membership, files)
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\n"}),
        (JOB, {"slurm/job_7/memory.max": "4000\n", "slurm/job_7/step_0/memory.max": "max\n"}),
        (OLD_DOCKER, {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_rss 1000\n"}),
    ],
)
def test_the_limit_of_a_container_or_a_job_bounds_the_memory(confine, membership, files):
    confine(membership, files)
    assert machine.available_memory() == 4000
