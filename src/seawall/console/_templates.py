"""The Jinja environment, which escapes every value, and the static files."""

import json
import zlib
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib import resources

import humanize
import jinja2
from markupsafe import Markup
from werkzeug.wrappers import Response

_ASSETS = {
    "/static/console.css": "text/css",
    "/static/console.js": "text/javascript",
    "/static/icon.svg": "image/svg+xml",
}


def render(template: str, values: Mapping[str, object]) -> bytes:
    # A payload from a broker may hold half of a surrogate pair, which UTF-8 cannot carry.
    return _environment().get_template(template).render(values).encode(errors="backslashreplace")


def asset(path: str) -> Response | None:
    """Links to a static file carry its checksum, so browsers may keep it."""
    if path not in _ASSETS:
        return None
    return Response(_contents(path), mimetype=_ASSETS[path], headers={"Cache-Control": "max-age=86400"})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@cache
def _contents(path: str) -> bytes:
    return (resources.files("seawall.console") / path.lstrip("/")).read_bytes()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seawall.console"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "counted": counted,
        "age": humanize.naturaldelta,
        "when": _when,
        "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
        "checksum": lambda path: zlib.crc32(_contents(path)),
    }
    return environment


def _when(time: datetime) -> Markup:
    relative = humanize.naturaltime(datetime.now(UTC) - time)
    return Markup('<time datetime="{}" title="{} UTC">{}</time>').format(
        time.isoformat(timespec="seconds"), f"{time:%Y-%m-%d %H:%M:%S}", relative
    )
