"""A bundle's report.html: one self-contained page, made from the manifest alone."""

import jinja2

from edgesod.bundle import title
from edgesod.evaluate.metrics import LABELS
from edgesod.report import findings


def render_export(manifest: findings.Manifest) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("edgesod.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("export.html").render(
        m=manifest, title=title(manifest), words=findings, labels=LABELS
    )
