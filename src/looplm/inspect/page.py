"""A trace as one HTML page, which loads nothing from anywhere."""

import base64
import hashlib
from pathlib import Path

import jinja2

from looplm.inspect.trace import Trace


def page(trace: Trace, title: str = "looplm") -> str:
    """Text from the prompt and the model reaches the page only as JSON, and the script shows it only as text."""
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    script = Path(__file__).with_name("page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(template).render(title=title, trace=trace.as_json(), script=script, digest=digest)
