import pytest
import torch
from support import lively, random_ids

import looplm

LENGTHS = [[7, 1, 2, 70], [80], [3, 40, 37]]
HALTING_DELTANET = {"halting": {"kind": "gate", "threshold": 0.7}}


@pytest.mark.parametrize(
    ("name", "changes"), [(name, {}) for name in looplm.TEXT_PRESETS] + [("lt2-hybrid", HALTING_DELTANET)], ids=str
)
def test_packed_documents_equal_separate_ones(name, changes):
    model, ids = lively(name, size=1, **changes), random_ids(3, 80)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
    with torch.no_grad():
        packed = model(ids, positions=positions).logits
        for row, lengths in enumerate(LENGTHS):
            alone = torch.cat([model(document[None]).logits[0] for document in ids[row].split(lengths)])
            torch.testing.assert_close(packed[row], alone, atol=1e-3, rtol=1e-4)
