"""A trace as one HTML page, which loads nothing from anywhere."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from looplm.inspect.trace import Trace

_STATIC = Path(__file__).with_name("static")
# One file cannot import modules, so these are joined into one. Each uses only those before it.
_SCRIPTS = ("elements", "data", "charts", "exits", "shading", "selection", "map", "prompt", "grid", "token", "main")


def page(trace: Trace, title: str = "looplm") -> str:
    """Text from the prompt and the model reaches the page only as JSON, and the script shows it only as text."""
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    return rendered("page", script, title=title, trace=trace.as_json())


def rendered(name: str, script: str, **values: Any) -> str:
    """The template of that name, with its style sheet."""
    style = _read(f"{name}.css")
    policy = f"default-src 'none'; base-uri 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.from_string(_read(f"{name}.html"))
    return template.render(script=script, style=style, policy=policy, **values)


def _read(name: str) -> str:
    return (_STATIC / name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
