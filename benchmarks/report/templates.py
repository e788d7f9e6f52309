"""Rendering the HTML templates of this package into self-contained pages."""

import base64
from functools import cache
from pathlib import Path

import jinja2


def _encode_data_url(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["data_url"] = _encode_data_url
    return environment.from_string(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def render_page(template_name: str, **variables: object) -> bytes:
    """Return the page as UTF-8. Every value is escaped, so users' text stays text."""
    return _load_template(template_name).render(variables).encode(errors="replace")
