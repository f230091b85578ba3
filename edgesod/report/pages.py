"""Self-contained HTML pages. Whatever a user named stays text in them."""

import base64
from typing import Any

import jinja2

from edgesod.bundle import title
from edgesod.evaluate.metrics import LABELS
from edgesod.report import findings


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("edgesod.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    return environment.get_template(template).render(words=findings, labels=LABELS, **values).encode(errors="replace")


def render_export(manifest: findings.Manifest) -> bytes:
    """A bundle's report.html, made from the manifest alone."""
    return render("export.html", m=manifest, title=title(manifest))
