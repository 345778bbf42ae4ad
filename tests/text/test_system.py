import pytest

from looplm.text.system import with_one_system
from looplm.text.template import ChatTemplate

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


@pytest.mark.parametrize(
    ("given", "expected"), [("sdu", "s01 u2"), ("us", "u01"), ("uassu", "u0 a1 u234"), ("uatsu", "u0 a1 t23 u4")]
)
def test_later_system_messages_stay_where_they_were_said(given, expected):
    messages = with_one_system([{"role": ROLES[role], "content": str(index)} for index, role in enumerate(given)])
    assert " ".join(each["role"][0] + each["content"].replace("\n\n", "") for each in messages) == expected


@pytest.mark.parametrize(
    ("loop", "takes"),
    [("messages", True), ("messages if m.role != 'system' or m == messages[0]", False), ("messages[::-1]", False)],
)
def test_only_a_template_that_prints_them_in_place_gets_them_as_they_are(loop, takes):
    template = ChatTemplate({"default": f"{{% for m in {loop} %}}{{{{ m.content }}}}{{% endfor %}}"}, {})
    assert template.probe({}).takes_later_system == takes
