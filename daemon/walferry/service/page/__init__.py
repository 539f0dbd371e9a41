"""The status page and the runbook, each as one document.

The style and the script are put inside it, because no relative link is right both for `/prefix` and for
`/prefix/`. The policy lets the browser run exactly those two, and ask nobody but the daemon.
"""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from string import Template
from typing import NamedTuple

_SCRIPTS = ("text.js", "plots.js", "tables.js", "overview.js")


class StatusPage(NamedTuple):
    """The document, and the content security policy that goes with it."""

    html: bytes
    policy: str


@cache
def status_page() -> StatusPage:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    html = Template(_read("page.html")).substitute(style=style, script=script)
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)};"
        " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return StatusPage(html.encode(), policy)


@cache
def runbook() -> bytes:
    """The manual's runbook, with an anchor at each heading and at each reason."""
    from markdown_it import MarkdownIt  # most daemons are never asked for it

    body = MarkdownIt("js-default").render(_read("runbook.md"))
    body = re.sub(
        r"<h2>([\w ]+)", lambda found: f'<h2 id="{found[1].lower().replace(" ", "-")}">{found[1]}', body
    )
    body = re.sub(r"<tr>(\n<td><code>(\w+)</code></td>)", r'<tr id="reason-\2">\1', body)
    # The daemon serves no other page of the manual, so a link to one becomes its name.
    body = re.sub(r'<a href="([\w-]+\.md)[^"]*">(.*?)</a>', r"\2 (docs/\1)", body, flags=re.DOTALL)
    return Template(_read("runbook.html")).substitute(style=_read("page.css"), body=body).encode()


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
