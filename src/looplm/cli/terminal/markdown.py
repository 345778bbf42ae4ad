"""Draws a model's Markdown as lines for a terminal.

A model also writes code, maths and tags outside code spans. Whatever part of Markdown would hide some of that is off.
"""

from typing import ClassVar, Self

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from looplm.cli.output import printable

type Line = list[Segment]

_PARSER = MarkdownIt("commonmark", {"html": False})
_PARSER.enable(["table", "strikethrough"])
_PARSER.disable(["entity", "escape", "image", "reference"])


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    lines = text.split("\n")
    blocks = _blocks("\n".join(lines[:-1]))  # the last line may yet become anything
    if len(blocks) < 2:
        return "", text
    span = blocks[-1][0].map
    assert span
    return "\n".join(lines[: span[0]]) + "\n", "\n".join(lines[span[0] :])


def draw(text: str, console: Console) -> list[Line]:
    """Each block is followed by an empty line."""
    lines: list[Line] = []
    for tokens in _blocks(text):
        drawn = [_cleaned(line) for line in console.render_lines(_Block(tokens), pad=False)]
        filled = [index for index, line in enumerate(drawn) if line]
        if filled:
            lines += [*drawn[filled[0] : filled[-1] + 1], []]
    return lines


def _blocks(text: str) -> list[list[Token]]:
    blocks: list[list[Token]] = []
    for token in _PARSER.parse(text):
        if token.level == 0 and token.nesting >= 0:
            blocks.append([])
        blocks[-1].append(token)
        _keep_as_written(token.children or [])
    return blocks


def _keep_as_written(inline: list[Token]) -> None:
    """Line breaks stay, and so do the marks in 2*3*4 and __init__."""
    are_literal = []  # for each emphasis that is open
    before = ""
    for token in inline:
        is_literal = False
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.type in ("em_open", "strong_open"):
            is_literal = token.markup == "__" or (before.isascii() and before.isalnum())
            are_literal.append(is_literal)
        elif token.type in ("em_close", "strong_close"):
            is_literal = are_literal.pop()
        if is_literal:
            token.type = "text"
            token.content = token.markup
        if token.content or token.type != "text":
            before = token.content[-1:]


def _cleaned(line: Line) -> Line:
    """Without padding at its end. The parser decodes addresses, and so can make control characters of its own."""
    segments = [Segment(printable(segment.text), segment.style) for segment in line]
    while segments and not segments[-1].text.strip():
        segments.pop()
    if segments:
        segments[-1] = Segment(segments[-1].text.rstrip(), segments[-1].style)
    return segments


class _Code(markdown.CodeBlock):
    """With no margin, so that it can be copied, and in the terminal's own colours."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}  # all on the left


class _Table(markdown.TableElement):
    """A long word goes on in the next line, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Item(markdown.ListItem):
    """It keeps its own number, and shows it even with no text: "42." is a list."""

    written_number: str
    is_empty = True

    @classmethod
    def create(cls, _: markdown.Markdown, token: Token) -> Self:
        item = cls()
        item.written_number = token.info
        return item

    def on_child_close(self, context: markdown.MarkdownContext, child: markdown.MarkdownElement) -> bool:
        self.is_empty = False
        return super().on_child_close(context, child)

    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        if self.is_empty:
            self.elements.append(Text(" "))
        number = int(self.written_number)
        return super().render_number(console, options, number, max(number, last_number))


class _Block(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
        "list_item_open": _Item,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)  # a link's address is shown, and cannot hide behind its text
        self.parsed = tokens
