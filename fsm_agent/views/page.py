"""The viewer's page: one document with its styles and scripts inside, whether it is served or exported."""

import base64
import hashlib
from importlib.resources import files
from typing import Any, NamedTuple

from fsm_agent.machine.messages import to_json
from fsm_agent.store.run import Run
from fsm_agent.views.page_data import cost_data, run_data

RUN_SCRIPTS = ("dom.js", "diagram.js", "trace.js", "context.js", "run.js")
APP_SCRIPTS = ("api.js", "inbox.js", "pages.js", "app.js")

DOCUMENT = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fsm-agent</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


class Page(NamedTuple):
    html: str
    policy: str
    """Its Content-Security-Policy, which admits its own script and styles and no others."""


def export_html(run: Run[Any]) -> str:
    """The run's step-by-step page as one file that needs no server and no network."""
    return _page((*RUN_SCRIPTS, "export.js"), "'none'", {"run": run_data(run), "costs": cost_data(run)}).html


def app_page() -> Page:
    return _page((*RUN_SCRIPTS, *APP_SCRIPTS), "'self'")


def _page(scripts: tuple[str, ...], connect: str, data: Any = None) -> Page:
    style, script = _static("style.css"), "\n".join(map(_static, scripts))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        f"connect-src {connect}; base-uri 'none'; form-action 'none'"
    )
    inert = to_json(data).replace("<", "\\u003c")  # Stored text must not close its element.
    return Page(DOCUMENT.format(policy=policy, style=style, script=script, data=inert), policy)


def _static(name: str) -> str:
    return (files("fsm_agent.views") / "static" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
