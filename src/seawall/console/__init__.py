"""The web console: pages on which to see a store's work and steer it.

It is one WSGI application, which ASGI servers and Django reach through thin adapters. A request passes the checks in
`_access`, and then goes to a function in `_overview`, `_pages` or `_actions`. Those only call the store's own methods,
as the command line does.
"""

from seawall._util.extras import needs_extra

with needs_extra("console"):
    from seawall.console._app import Console

__all__ = ["Console"]
