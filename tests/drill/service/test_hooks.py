"""The hooks, in a real process with real clients and servers."""

import asyncio
import contextlib
import json
import os
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import trustme

from seawall._drill.service import hooks
from seawall._drill.service.control import Control
from seawall._drill.service.proxy import FaultProxy
from seawall._drill.service.settings import DrillSettings
from seawall._startup.launch import environment
from tests.support.databases import shared_server


async def answer(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@contextlib.asynccontextmanager
async def hooked(*arguments, **settings):
    control = Control(DrillSettings(("serve",), **settings), own_ports=[])
    async with control.serving() as address:
        base = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env = environment(hooks.__name__, base | {hooks.CONTROL_VARIABLE: address})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=env, **pipes)
        try:
            yield control, process
        finally:
            process.stdin.close()
            await process.wait()


async def test_every_client_goes_through_the_proxy(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    database = shared_server("postgresql").port
    async with contextlib.AsyncExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        tls = await exits.enter_async_context(await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context))
        plain = await exits.enter_async_context(await asyncio.start_server(answer, "127.0.0.1", 0))
        await exits.enter_async_context(await asyncio.start_unix_server(answer, f"{folder}/http"))
        # The shared PostgreSQL has no socket file, so a relay gives it one.
        relay = FaultProxy("relay", ["127.0.0.1"], database)
        await exits.enter_async_context(await asyncio.start_unix_server(relay._accept, f"{folder}/.s.PGSQL.{database}"))
        servers = {"authority": str(tmp_path / "authority.pem"), "postgresql": database, "folder": folder}
        servers |= {"tls": tls.sockets[0].getsockname()[1], "plain": plain.sockets[0].getsockname()[1]}
        servers["unix"] = f"{folder}/http"
        program = hooked(Path(__file__).with_name("clients.py"), json.dumps(servers))
        control, process = await exits.enter_async_context(program)

        async def errors():
            process.stdin.write(b"\n")
            return json.loads(await process.stdout.readline())

        assert {name: error for name, error in (await errors()).items() if error} == {}
        assert {proxy.name: proxy.protocol for proxy in control.proxies} == {
            f"localhost:{servers['tls']}": "TLS",
            f"localhost:{servers['plain']}": "HTTP",
            f"localhost:{database}": "PostgreSQL",
            f"{folder}/http": "HTTP",
            f"{folder}/.s.PGSQL.{database}": "PostgreSQL",
        }
        for proxy in control.proxies:
            proxy.begin("outage", 0)
        assert [name for name, error in (await errors()).items() if not error] == []
        for proxy in control.proxies:
            proxy.mend()
        assert not any((await errors()).values())


async def test_a_client_with_no_hook_needs_consent(tmp_path):
    (tmp_path / "pylibmc.py").touch()
    (tmp_path / "app.py").write_text("try:\n  import pylibmc\nfinally:\n  print('ran')")
    async with hooked(tmp_path / "app.py") as (control, process):
        assert await process.stdout.read() == b""
    assert "--allow-library pylibmc" in control.must_stop
    async with hooked(tmp_path / "app.py", allow_libraries=("pylibmc",)) as (control, process):
        assert await process.stdout.read() == b"ran\n"
    assert (control.must_stop, control.unhooked_libraries) == (None, ["pylibmc"])


def test_curl_follows_no_redirect_off_this_machine(monkeypatch):
    monkeypatch.setattr(hooks, "_ask", lambda **address: 2)
    monkeypatch.setattr(hooks, "_greeting", {"allowed_hosts": [], "closed_port": 1})
    first, *direct, last = hooks._curl_redirections("https://api.invalid/path")
    assert (first, last) == ("api.invalid:443:127.0.0.1:2", "::127.0.0.1:1")
    assert direct == ["localhost::localhost:", "127.0.0.1::127.0.0.1:", "[::1]::[::1]:"]
