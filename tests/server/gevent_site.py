"""The Flask site, in a process that gevent has patched."""

from gevent import monkey

monkey.patch_all()

from tests.server.sites import flask_site  # noqa: E402, F401
