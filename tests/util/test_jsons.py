import pytest

from looplm import LooplmError
from looplm.util.jsons import MAX_NESTING, check_nesting, parse_json


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("encode", [str, str.encode])
def test_the_limit_is_exact(opening, closing, encode):
    assert parse_json(encode(opening * MAX_NESTING + "1" + closing * MAX_NESTING))
    for depth in (MAX_NESTING + 1, 700, 1_000_000):
        with pytest.raises(LooplmError, match="nested more than 128"):
            parse_json(encode(opening * depth + "1" + closing * depth))


def test_brackets_in_strings_and_side_by_side_do_not_count():
    assert parse_json(f'["{"[" * 1000}", {"[], " * 1000} 1]')[-1] == 1


def test_a_value_that_holds_itself_is_refused():
    value = []
    value += [value, value]
    with pytest.raises(LooplmError):
        check_nesting(value)
