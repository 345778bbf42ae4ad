"""Markdown for the chat page: what it renders, and what it never lets through."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from looplm.serve.page.markdown import to_html
from looplm.serve.page.routes import MAX_MARKDOWN

PIECES = [
    *("\n", "\n\n", " ", "x", '"', "`", "```", "```html\n", "$", "$$", "\\(", "\\)", "[", "](", ")", "![", "<", ">"),
    *("<script>", "<img src=x onerror=f()>", "&lt;b&gt;", "|a|\n|-:|\n", "javascript:f()", "https://example.com/"),
    *(r"$\text{<img src=x>}$", r"$\text{&#x3c;script>}$", r"$\href{javascript:f()}{x}$", r"$\style{color:red}{x}$"),
]
SAFE_TAG = re.compile("a|blockquote|br|code|em|h[1-6r]|li|[ou]l|p|pre|s|span|strong|table|t(head|body|[rhd])|m[a-z]+")


def elements(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_nothing_runs_or_loads(text):
    for tag, attributes in elements(to_html(text)):
        assert SAFE_TAG.fullmatch(tag)
        assert not [name for name in attributes if name in ("style", "src", "id") or name.startswith("on")]
        assert attributes.get("href", "https://").startswith("https://")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```python\nif x: pass", '<span class="k">if</span>'),  # a block that is still open
        ("```unknown\n<b>\n```", "&lt;b&gt;"),
        ("|a|\n|-:|\n|1|", '<td class="right">1</td>'),
        ("![a <cat>](https://example.com/c.png)", 'rel="noopener noreferrer">a &lt;cat&gt;</a>'),
        ("[here](/metrics)", "[here](/metrics)"),
        ("[here](data:image/png;base64,AAAA)", "[here](data:"),
        (r"so \( x_1 < 2 \)", "<mo>&lt;</mo>"),
        ("\\[\n\\frac{1}{2}\n\\]", 'display="block"><mrow><mfrac>'),
        ("$x^2$", "<msup>"),
        ("It costs $5 and $6, or $5-$6.", "It costs $5 and $6, or $5-$6."),
        ("`$x$`", "<code>$x$</code>"),
        ("$x^^$", "<code>$x^^$</code>"),
        (r"$\def\a{\a\a}\a$", r"<code>$\def\a{\a\a}\a$</code>"),
    ],
)
def test_renders(text, expected):
    assert expected in to_html(text)


@pytest.mark.parametrize(
    "text",
    [
        f"[a]: https://example.com/{'x' * 1000}\n\n{'[a] ' * 250}",
        ("|a" * 50 + "\n" + "|-" * 50 + "\n" + "a\n" * 100 + "\n") * 3,
    ],
    ids=["a long address that is used often", "wide tables of short rows"],
)
def test_a_small_text_makes_little_html(text):
    assert len(to_html(text)) < 20 * len(text)


def test_a_table_of_empty_cells_is_whole_and_ends_a_paragraph():
    assert to_html("So:\n|a|b|c|\n|-|-|-|\n" + "||||\n" * 50).count("<td>") == 150


def test_the_route(server):
    assert server.call("/page/markdown", {"text": "*a*"}) == (200, {"html": "<p><em>a</em></p>\n"})
    for text in ("a" * (MAX_MARKDOWN + 1), "\ud800", 5):
        assert server.call("/page/markdown", {"text": text})[0] == 400
