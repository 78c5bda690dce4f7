"""`seawall console`: serves the web console on this machine, to whoever has the token that it prints."""

import contextlib
import logging
import socket

import click

from seawall._cli._loading import CannotRun
from seawall._cli._store import opened, store_argument
from seawall._cli.pause import login_name
from seawall._util.extras import needs_extra

_LOOPBACK = "127.0.0.1"


@click.command()
@store_argument
@click.option("--port", type=click.IntRange(0, 65535), default=8484, show_default=True, help="0 takes any free port.")
@click.option("--metrics", metavar="URL", multiple=True, help="A service's metrics page. Repeat it for each replica.")
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
def command(target: str, port: int, metrics: tuple[str, ...], read_only: bool) -> None:
    """Serve the web console on 127.0.0.1, and print its address with a token. Ctrl-C ends it.

    STORE is module:attribute or a database URL, and defaults to $SEAWALL_STORE.
    """
    with needs_extra("console"):
        import waitress  # type: ignore[import-untyped]

        from seawall.console import Console
        from seawall.console._access import TokenLogin

    login = TokenLogin(login_name())
    with opened(target) as store, _listen(port) as listener, contextlib.suppress(KeyboardInterrupt):
        console = Console(store, authorize=login, read_only=read_only, metrics=metrics)
        # It adds a handler only if the application has set up no logging of its own.
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = waitress.create_server(console, sockets=[listener], max_request_body_size=2**20)
        click.echo(f"The console is at http://{_LOOPBACK}:{listener.getsockname()[1]}/?token={login.token}")
        server.run()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise CannotRun(f"port {port} cannot be used, so give another with --port: {error.strerror}") from None
