"""Runs inside the service, and leads each outgoing connection to the drill's fault proxy.

Each hook asks the drill where to connect, and changes only the address that is dialled. The host name stays as it was,
so TLS still verifies. If the drill does not answer, the connection fails: nothing goes out unasked.

`seawall._startup` loads this file by its path, so it imports nothing else of Seawall's. It uses `_socket`, since gevent
and eventlet must be free to patch `socket` first.
"""

import _socket
import contextlib
import functools
import json
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from seawall._startup.import_hooks import when_imported

CONTROL_VARIABLE = "SEAWALL_DRILL_CONTROL"
# These connect from compiled code that has no hook.
UNHOOKED_LIBRARIES = ("grpc", "confluent_kafka", "MySQLdb", "mariadb", "pyodbc", "pymssql", "pylibmc")
PG_SERVICE_FILE = "pg_service"

_LOOPBACK = "127.0.0.1"
_LONGEST_WAIT = 30
_MOST_NAMES = 1000
_CURL_PORTS = {"http": 80, "https": 443, "ftp": 21, "sftp": 22, "smtp": 25, "smtps": 465}
_PG_SOCKET_FOLDERS = ("/var/run/postgresql", "/tmp")

# Read now, since the service may clear its environment.
_control = os.environ.get(CONTROL_VARIABLE, "")
# The name that each numeric address and port was last resolved from. `connect` sees only the number.
_names: dict[tuple[str, int], str] = {}
# What the drill told this process when it started.
_greeting: dict[str, Any] = {}


def install() -> None:
    _greeting.update(_ask())
    # A process that leaves the service's group, as a daemon does, must still be ended with the drill.
    os.register_at_fork(after_in_child=_report_process_group)
    for name in ("setsid", "setpgrp", "setpgid"):
        setattr(os, name, _then_report_group(getattr(os, name)))
    when_imported("subprocess", _hook_subprocess)
    for name in ("socket", "gevent.socket"):
        when_imported(name, _hook_socket_module)
    when_imported("eventlet.greenio.base", lambda module: _hook_socket_class(module.GreenSocket))
    when_imported("uvloop", _hook_uvloop)
    when_imported("psycopg", _hook_psycopg)
    when_imported("psycopg2", _hook_psycopg2)
    when_imported("pycurl", _hook_pycurl)
    for name in UNHOOKED_LIBRARIES:
        when_imported(name, lambda module: _require_consent(module.__name__))


def _ask(**question: object) -> Any:
    port, token = _control.split()
    connection = _socket.socket()
    try:
        connection.settimeout(_LONGEST_WAIT)
        connection.connect((_LOOPBACK, int(port)))
        connection.sendall(f"{token} {json.dumps({'group': os.getpgrp(), **question})}\n".encode())
        answer = b""
        while not answer.endswith(b"\n"):
            if not (data := connection.recv(4096)):
                raise ConnectionRefusedError("the drill has ended")
            answer += data
        return json.loads(answer)
    finally:
        connection.close()


def _report_process_group(pid: int = 0) -> None:
    with contextlib.suppress(OSError):
        _ask(group=os.getpgid(pid))


def _then_report_group(change_group: Callable[..., None]) -> Callable[..., None]:
    def change(*pid_and_group: int) -> None:
        change_group(*pid_and_group)
        _report_process_group(*pid_and_group[:1])

    return change


def _hook_subprocess(subprocess: Any) -> None:
    """A child that is not Python cannot report a group of its own."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_report(process: Any, *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs)
        _report_process_group(process.pid)

    subprocess.Popen.__init__ = start_and_report


def _require_consent(library: str) -> None:
    if not _ask(library=library):
        # An exception could be caught, and the library used all the same. The drill tells the user why.
        os._exit(2)


def _text(host: str | bytes) -> str:
    return host if isinstance(host, str) else bytes(host).decode()


def _proxy_port(host: str | bytes, port: int | str) -> int | None:
    name = _text(host) or _LOOPBACK
    # A client may resolve a name without saying for which port.
    name = _names.get((name, int(port))) or _names.get((name, 0), name)
    answer: int | None = _ask(host=name, port=int(port))
    return answer


def _proxy_path(path: Any) -> Any:
    """Only a socket file that exists is a dependency. `multiprocessing` passes open files, which no proxy can relay."""
    name = os.fsdecode(path)
    if "\0" in name or "pymp-" in name or not os.path.exists(name):
        return path
    return _ask(host=os.path.abspath(name), port=None) or path


def _remember_names(host: str | bytes | None, found: Any) -> Any:
    if host:
        if len(_names) > _MOST_NAMES:
            _names.clear()
        # Clients often resolve a number that they got from a name, and that must not replace the name.
        _names.update({address[:2]: _text(host) for *_, address in found if address[0] != _text(host)})
    return found


def _hook_socket_module(module: Any) -> None:
    getaddrinfo = module.getaddrinfo

    @functools.wraps(getaddrinfo)
    def remembering(host: Any, *args: Any, **kwargs: Any) -> Any:
        return _remember_names(host, getaddrinfo(host, *args, **kwargs))

    module.getaddrinfo = remembering
    _hook_socket_class(module.socket)


def _hook_socket_class(socket_class: Any) -> None:
    def redirecting(connect: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda self, address: connect(self, _redirected(self, address))

    socket_class.connect = redirecting(socket_class.connect)
    socket_class.connect_ex = redirecting(socket_class.connect_ex)


def _redirected(sock: Any, address: Any) -> Any:
    if sock.type != _socket.SOCK_STREAM:
        return address
    if sock.family == _socket.AF_UNIX:
        return _proxy_path(address)
    if sock.family not in (_socket.AF_INET, _socket.AF_INET6) or (port := _proxy_port(*address[:2])) is None:
        return address
    return (_LOOPBACK if sock.family == _socket.AF_INET else f"::ffff:{_LOOPBACK}"), port


def _hook_uvloop(uvloop: ModuleType) -> None:
    """uvloop connects and resolves in libuv, and never calls the `socket` module for either."""
    loop = uvloop.Loop
    connect, connect_unix, getaddrinfo = loop.create_connection, loop.create_unix_connection, loop.getaddrinfo

    async def create_connection(self: Any, factory: Any, host: Any = None, port: Any = None, **options: Any) -> Any:
        if host is not None and (proxy_port := _proxy_port(host, port)) is not None:
            if options.get("ssl") and options.get("server_hostname") is None:
                options["server_hostname"] = host
            host, port, options["family"] = _LOOPBACK, proxy_port, _socket.AF_INET
        return await connect(self, factory, host, port, **options)

    async def create_unix_connection(self: Any, factory: Any, path: Any = None, **options: Any) -> Any:
        return await connect_unix(self, factory, path and _proxy_path(path), **options)

    async def remembering(self: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
        return _remember_names(host, await getaddrinfo(self, host, *args, **kwargs))

    loop.create_connection, loop.create_unix_connection = create_connection, create_unix_connection
    loop.getaddrinfo = remembering


def _hook_psycopg(psycopg: Any) -> None:
    """psycopg splits its parameters into one attempt for each address, and hands each to libpq."""
    attempts, async_attempts = psycopg.connection.conninfo_attempts, psycopg.connection_async.conninfo_attempts_async

    async def redirected_async_attempts(parameters: dict[str, Any]) -> Any:
        return await async_attempts(_redirected_libpq(parameters))

    psycopg.connection.conninfo_attempts = lambda parameters: attempts(_redirected_libpq(parameters))
    psycopg.connection_async.conninfo_attempts_async = redirected_async_attempts


def _hook_psycopg2(psycopg2: Any) -> None:
    connect, extensions = psycopg2._connect, psycopg2.extensions

    def redirected_connect(dsn: str, *args: Any, **kwargs: Any) -> Any:
        return connect(extensions.make_dsn(**_redirected_libpq(extensions.parse_dsn(dsn))), *args, **kwargs)

    psycopg2._connect = redirected_connect


def _redirected_libpq(parameters: dict[str, Any]) -> dict[str, Any]:
    """libpq dials `hostaddr` and checks the certificate against `host`. Each lists one item for each server."""

    def listed(key: str) -> list[str]:
        return str(parameters.get(key) or os.environ.get(f"PG{key.upper()}", "")).split(",")

    hosts, addresses, ports = listed("host"), listed("hostaddr"), listed("port")
    if listed("service") != [""]:
        # The address may be in a file that only libpq reads.
        _require_consent(PG_SERVICE_FILE)
        return parameters
    count = max(len(hosts), len(addresses))
    columns = (items * count if len(items) == 1 else items for items in (hosts, addresses, ports))
    servers = [_redirected_server(*server) for server in zip(*columns, strict=True)]
    joined = map(",".join, zip(*servers, strict=True))
    return {**parameters, **dict(zip(("host", "hostaddr", "port"), joined, strict=True))}


def _redirected_server(host: str, address: str, port: str) -> tuple[str, str, str]:
    port = port or "5432"
    if address or host[:1] not in ("", "/", "@"):
        proxy_port = _proxy_port(address or host, port)
        return (host, address, port) if proxy_port is None else (host, _LOOPBACK, str(proxy_port))
    for folder in [host] if host else _PG_SOCKET_FOLDERS:
        if os.path.exists(path := f"{folder}/.s.PGSQL.{port}"):
            return os.path.dirname(_proxy_path(path)), "", port
    return host, address, port


def _hook_pycurl(pycurl: Any) -> None:
    """A handle may be used many times, so it asks where to connect before each transfer."""

    def remembering_url(set_option: Callable[[Any, int, Any], None]) -> Callable[[Any, int, Any], None]:
        def method(curl: Any, option: int, value: Any) -> None:
            set_option(curl, option, value)
            if option == pycurl.URL and value is not None:
                curl._seawall_drill_url = _text(value)

        return method

    def redirect(curl: Any) -> None:
        # A proxy of the service's own would carry requests past the drill.
        base.setopt(curl, pycurl.PROXY, "")
        base.setopt(curl, pycurl.CONNECT_TO, _curl_redirections(getattr(curl, "_seawall_drill_url", "")))

    def redirecting(perform: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def method(curl: Any) -> Any:
            redirect(curl)
            return perform(curl)

        return method

    class CurlMulti(pycurl.CurlMulti):  # type: ignore[misc]
        def add_handle(self, curl: Any) -> None:
            redirect(curl)
            super().add_handle(curl)

    base = pycurl.Curl
    methods = {name: redirecting(getattr(base, name)) for name in ("perform", "perform_rb", "perform_rs")}
    setters = {name: remembering_url(getattr(base, name)) for name in ("setopt", "setopt_string")}
    pycurl.Curl, pycurl.CurlMulti = type("Curl", (base,), {**methods, **setters}), CurlMulti


def _curl_redirections(url: str) -> list[str]:
    """Rules of the form HOST:PORT:NEW-HOST:NEW-PORT. curl takes the first that matches, and an empty part matches all.

    curl follows an HTTP redirect without asking again, so the last rule sends every other host to a closed port.
    """
    rules = []
    with contextlib.suppress(ValueError):  # curl reports a bad URL itself
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, parts.port or _CURL_PORTS.get(parts.scheme)
        if host and port and (proxy_port := _proxy_port(host, port)):
            rules.append(f"{_bracketed(host)}:{port}:{_LOOPBACK}:{proxy_port}")
    direct = map(_bracketed, ("localhost", _LOOPBACK, "::1", *_greeting["allowed_hosts"]))
    return [*rules, *(f"{host}::{host}:" for host in direct), f"::{_LOOPBACK}:{_greeting['closed_port']}"]


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
