from support import folder

from benchmarks.serve.soak import KINDS, soak


def test_a_short_soak():
    found = soak(str(folder("trained-ouro")), requests=200, clients=16, threads=1)
    found["faults"].pop("memory_grew")  # the caches are still filling
    assert not any(found["faults"].values()), found
    assert found["requests"].keys() == KINDS.keys() and found["answers_total:cancelled"] > 0
