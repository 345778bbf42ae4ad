import os

import pytest
from support import folder

from benchmarks.serve.soak import STALLED, soak
from benchmarks.serve.soak_clients import KINDS


@pytest.mark.skipif(os.name == "nt", reason="the soak ends with SIGTERM")
def test_a_short_soak():
    found = soak(str(folder("trained-ouro")), requests=160, clients=16, threads=1)
    assert not any(found["faults"].values()), found
    assert found["requests"].keys() == {*KINDS, STALLED}
    assert found["cancelled"] > 0
    assert found["preemptions"] > 0
    assert found["resumed_tokens"] > 0
