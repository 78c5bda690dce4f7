import socket
import ssl

import pytest
import trustme

from tests.http_client.kinds import KINDS
from tests.support.http_server import HttpServer


@pytest.fixture
def server():
    with HttpServer() as server:
        yield server


@pytest.fixture
def elsewhere():
    with HttpServer() as server:
        yield server


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A certificate authority's file, and a server's context with its certificate for localhost."""
    ca, path = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    ca.cert_pem.write_to_path(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("localhost").configure_cert(context)
    return str(path), context


@pytest.fixture
def tls_server(authority):
    with HttpServer(authority[1]) as server:
        server.ca_file = authority[0]
        yield server


@pytest.fixture
def refusing_url():
    """A port that is ours, and on which nobody listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"


@pytest.fixture
def mute_tls_url():
    """A port that completes the TCP handshake and never starts on TLS."""
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield f"https://127.0.0.1:{sock.getsockname()[1]}"


@pytest.fixture
def brief_pool_wait(monkeypatch):
    """A request gives up on a full pool long before its timeout."""
    monkeypatch.setattr("seawall._http_client.connections._POOL_WAIT_SHARE", 0.005)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def connect(kind):
    """Makes clients of the kind under test, and closes them."""
    made = []

    def connect(dependency, **options):
        made.append(KINDS[kind](dependency, **options))
        return made[-1]

    yield connect
    for client in made:
        await client.close()
