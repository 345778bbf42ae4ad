import pytest

from looplm.util import machine


@pytest.mark.parametrize(
    ("texts", "cores"),
    [(["max 100000\n"], 8), (["250000 100000\n"], 2), (["50000\n", "100000\n"], 1), (["-1\n", "100000\n"], 8)],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, texts, cores):
    files = [tmp_path / str(index) for index in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    monkeypatch.setattr(machine, "_CPU_QUOTAS", [files])
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    assert machine.usable_cores() == cores
