"""LaTeX in Markdown, between the marks that models write, as MathML. Browsers draw that with no script or font."""

import re
from html import escape, unescape
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# No formula holds its own opening mark, so a mark that is never closed costs a search only as far as the next one.
_FORMULA = re.compile(
    r"""
      \\\[ (?P<brackets> (?: [^\\] | \\[^\[\]] ){1,2000}+ ) \\\]
    | \\\( (?P<parentheses> (?: [^\\] | \\[^()] ){1,2000}+ ) \\\)
    | \$\$ (?P<dollars> [^$]{1,2000}+ ) \$\$
    | \$ (?!\s) (?P<dollar> [^$`\n]{1,2000}+ ) (?<![\s\\]) \$ (?!\w)  # not "$5 and $6", nor "$HOME/$USER"
    """,
    re.VERBOSE,
)
_DISPLAYED = ("brackets", "dollars")
_DEFINITION = re.compile(
    r"\\(def|newcommand|newenvironment|DeclareMathOperator)"
)  # a few macros can expand without end
# LaTeX can also set a link, a class or a style.
_LAYOUT_ATTRIBUTES = re.compile(
    "accent|column(align|lines|spacing)|depth|display(style)?|fence|form|height|largeop|linethickness|[lr]space"
    "|mathvariant|(max|min)size|movablelimits|notation|row(lines|spacing)|scriptlevel|separator|stretchy|width"
)


def read_formula(state: StateInline, silent: bool) -> bool:
    """An inline rule for markdown-it."""
    found = _FORMULA.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.markup = found[0]
        token.content = found[found.lastgroup or 0]
        token.info = "block" if found.lastgroup in _DISPLAYED else "inline"
    state.pos = found.end()
    return True


def to_mathml(token: Token) -> str:
    source = f"<code>{escape(token.markup)}</code>"
    if _DEFINITION.search(token.content):
        return source
    try:
        math = convert_to_element(token.content, display=token.info)
        for element in math.iter():
            element.text = unescape(element.text or "")  # the converter spells symbols as entities
            element.attrib = {name: value for name, value in element.items() if _LAYOUT_ATTRIBUTES.fullmatch(name)}
        return ElementTree.tostring(math, encoding="unicode")
    except Exception:  # the converter's errors share no base class, and a model's LaTeX is often wrong
        return source
