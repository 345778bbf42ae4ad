"""What an exporter has never heard of is refused by name."""

from typing import Literal

import pytest

import looplm
from looplm.export import export
from looplm.export.expressible import ANY, unlisted
from looplm.spec import axes
from looplm.spec.axes.carries import NormCarry


class OwnAttention(axes.Attention):
    kind: Literal["exported-attention"] = "exported-attention"


class OwnMlp(axes.Dense):
    kind: Literal["exported-mlp"] = "exported-mlp"


class OwnCarry(NormCarry):
    kind: Literal["exported-carry"] = "exported-carry"


@pytest.mark.parametrize("format", ["hf", "gguf"])
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"mixers": [OwnAttention(heads=2, kv_heads=2, head_dim=16)]}, "exported-attention"),
        ({"mlp": OwnMlp(width=32)}, "exported-mlp"),
        ({"carry": OwnCarry()}, "exported-carry"),
        ({"overrides": [{"blocks": [0], "positions": "none"}]}, "no overrides"),
        ({"shape": {"core": 2, "inner": [{"blocks": 1, "loops": 2}]}}, "no shape.inner"),
        ({"shape": {"core": 2, "inner": [{"blocks": 1, "loops": 2}]}, "loops": 1, "carry": "none"}, "no shape.inner"),
    ],
)
def test_it_is_refused_by_name(format, changes, name, tmp_path):
    with pytest.raises(looplm.LooplmError, match=f"cannot express this design: .*{name}"):
        export(looplm.build("nanbeige", size=1, **changes), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_setting_that_is_added_later_passes_only_at_its_default():
    class Later(axes.Shape):
        reverse: bool = False

    assert unlisted(Later(core=2), {"core": ANY}) is None
    assert unlisted(Later(core=2, reverse=True), {"core": ANY}) == "reverse True"
