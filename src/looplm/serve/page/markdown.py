"""A model's Markdown as HTML that runs nothing and loads nothing: raw HTML stays text, and an image becomes a link."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any, override

import pygments
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from looplm.serve.page.formulas import read_formula, to_mathml

_SAFE_LINK = re.compile("https?://|mailto:", re.IGNORECASE)
_LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer"'
_TOKENS_PER_CELL = 3
_SPARE_CELLS = 500

# A lexer's regular expressions hold the GIL, which the engine needs. So only well-worn ones run, and on short code.
_MOST_HIGHLIGHTED = 10_000  # characters in one block
_COMMON_LEXERS = (
    "bash c cpp csharp css cuda diff docker go haskell html ini java javascript json jsx julia kotlin latex lua make "
    "php powershell python r ruby rust scala sql swift toml tsx typescript xml yaml"
)
_LANGUAGES = {
    alias
    for _, aliases, _, _ in get_all_lexers(plugins=False)
    if set(aliases).intersection(_COMMON_LEXERS.split())
    for alias in aliases
}


class _Renderer(RendererHTML):
    """Each method writes the tokens of the type that it is named after."""

    def link_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return _opened_link(tokens[index].attrs["href"])

    @override
    def image(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        token = tokens[index]
        return f"{_opened_link(token.attrs['src'])}{escape(token.content or 'image')}</a>"

    def formula(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return to_mathml(tokens[index])


class _Parser(MarkdownIt):
    @override
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


def _opened_link(url: object) -> str:
    address = escape(str(url))
    return f'<a href="{address}" title="{address}" {_LINK_ATTRIBUTES}>'


def _highlight(code: str, language: str, _attributes: str) -> str:
    """An empty result leaves the code plain."""
    if language.lower() not in _LANGUAGES or len(code) > _MOST_HIGHLIGHTED:
        return ""
    return pygments.highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True))


def _bounded_table(state: StateBlock, first_line: int, end_line: int, silent: bool) -> bool:
    """Short rows are filled with empty cells, so a small text could make millions. It gets about one a character."""
    header = state.src[state.bMarks[first_line] : state.eMarks[first_line]]
    most_columns = header.count("|") + 1
    cells_left = _SPARE_CELLS + len(state.src) - len(state.tokens) // _TOKENS_PER_CELL
    return table(state, first_line, min(end_line, first_line + cells_left // most_columns), silent)


def _align_by_class(state: StateCore) -> None:
    """A table's cells come with style attributes, which the page's policy forbids."""
    for token in state.tokens:
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")


_PARSER = _Parser("js-default", {"html": False, "breaks": True, "highlight": _highlight}, renderer_cls=_Renderer)
_PARSER.disable("reference")  # each use would repeat an address of any length
_PARSER.block.ruler.at("table", _bounded_table, {"alt": ["paragraph"]})
_PARSER.inline.ruler.before("escape", "formula", read_formula)
_PARSER.core.ruler.push("align_by_class", _align_by_class)


def to_html(text: str) -> str:
    return _PARSER.render(text)
