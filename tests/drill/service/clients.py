"""Calls servers through each client that the drill hooks, and prints the clients that failed. Tests run it hooked."""

import asyncio
import http.client
import json
import socket
import ssl
import sys

import aiohttp
import asyncpg
import gevent.socket
import psycopg
import psycopg2
import pycurl
import uvloop

servers = json.loads(sys.argv[1])
context = ssl.create_default_context(cafile=servers["authority"])
postgresql = {"host": "localhost", "port": servers["postgresql"], "user": "postgres"}


def over_tls():
    connection = http.client.HTTPSConnection("localhost", servers["tls"], context=context)
    connection.request("GET", "/")
    assert connection.getresponse().status == 200


def new_curl():
    curl = pycurl.Curl()
    curl.setopt(pycurl.URL, f"https://localhost:{servers['tls']}/")
    curl.setopt(pycurl.CAINFO, servers["authority"])
    return curl


def with_curl_multi():
    multi, curl = pycurl.CurlMulti(), new_curl()
    multi.add_handle(curl)
    while multi.perform()[1]:
        multi.select(0.01)
    assert curl.getinfo(pycurl.RESPONSE_CODE) == 200


def over_socket(sock, address):
    with sock:
        sock.connect(address)
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert sock.recv(100).startswith(b"HTTP/1.1 200")


async def with_streams():
    _, writer = await asyncio.open_connection("localhost", servers["tls"], ssl=context)
    writer.close()


async def with_aiohttp():
    async with aiohttp.ClientSession() as session, session.get(f"https://localhost:{servers['tls']}/", ssl=context):
        pass


async def with_asyncpg():
    await (await asyncpg.connect(**postgresql)).close()


async def with_async_psycopg():
    await (await psycopg.AsyncConnection.connect(**postgresql)).close()


CLIENTS = {
    "http.client": over_tls,
    "pycurl, with one handle": new_curl().perform,
    "pycurl's CurlMulti": with_curl_multi,
    "asyncio": lambda: asyncio.run(with_streams()),
    "uvloop": lambda: uvloop.run(with_streams()),
    "aiohttp on uvloop": lambda: uvloop.run(with_aiohttp()),
    "gevent": lambda: over_socket(gevent.socket.socket(), ("localhost", servers["plain"])),
    "IPv6": lambda: over_socket(socket.socket(socket.AF_INET6), ("::ffff:127.0.0.1", servers["plain"])),
    "Unix": lambda: over_socket(socket.socket(socket.AF_UNIX), servers["unix"]),
    "asyncpg on uvloop": lambda: uvloop.run(with_asyncpg()),
    "psycopg": lambda: psycopg.connect(**postgresql).close(),
    "async psycopg": lambda: asyncio.run(with_async_psycopg()),
    "psycopg2": lambda: psycopg2.connect(f"postgresql://postgres@localhost:{servers['postgresql']}").close(),
    "psycopg on Unix": lambda: psycopg.connect(**postgresql | {"host": servers["folder"]}).close(),
    "psycopg2 on Unix": lambda: psycopg2.connect(**postgresql | {"host": servers["folder"]}).close(),
}

for _ in sys.stdin:
    errors = {}
    for name, client in CLIENTS.items():
        try:
            client()
            errors[name] = None
        except Exception as error:
            errors[name] = repr(error)
    print(json.dumps(errors), flush=True)
