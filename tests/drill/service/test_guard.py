"""Who may get traffic. These test the decision alone: no name is looked up, and no connection is made."""

import pytest

from seawall._drill.errors import DrillError
from seawall._drill.service import control
from seawall._drill.service.addresses import may_reach, read_permission
from seawall._drill.service.settings import DrillSettings

REMOTE = "192.0.2.7"


@pytest.mark.parametrize(
    ("host", "resolved", "allow", "is_allowed"),
    [
        ("db", ["127.0.0.5", "::1", "::ffff:127.0.0.1"], [], True),
        ("db", [REMOTE], [], False),
        ("db", [f"::ffff:{REMOTE}"], [], False),
        ("db", [], [], False),
        ("localhost", ["127.0.0.1", REMOTE], [], False),
        ("DB.invalid.", [REMOTE], ["db.invalid"], True),
        ("db.invalid", [REMOTE], ["db.invalid:5432"], True),
        ("db.invalid", [REMOTE], ["db.invalid:6379"], False),
        ("prod.db.invalid", [REMOTE], ["db.invalid"], False),
        ("2001:db8::1", ["2001:db8::1"], ["[2001:db8::1]:5432"], True),
    ],
)
def test_only_loopback_and_named_hosts_may_be_reached(host, resolved, allow, is_allowed):
    assert may_reach(host, 5432, resolved, map(read_permission, allow)) is is_allowed


@pytest.mark.parametrize("text", ["", "https://db.invalid", "db.invalid:many", "*.invalid"])
def test_a_permission_that_would_match_nothing_is_refused(text):
    with pytest.raises(DrillError, match="HOST or HOST:PORT"):
        read_permission(text)


async def test_a_remote_host_gets_a_closed_port_and_no_proxy(monkeypatch):
    async def resolve(host, port):
        return [REMOTE] if host.endswith(".invalid") else ["127.0.0.1"]

    monkeypatch.setattr(control, "resolve", resolve)
    server = control.Control(DrillSettings(("serve",), allow=("staging.invalid",)), own_ports=[8000])
    async with server.serving():
        assert await server.redirect("prod.invalid", 5432) == server._closed_port
        assert await server.redirect("prod.invalid", 8000) == server._closed_port
        assert await server.redirect("localhost", 8000) is None
        assert await server.redirect("staging.invalid", 5432) != server._closed_port
        assert await server.redirect("localhost", 5432) == await server.redirect("127.0.0.1", 5432)
    assert server.blocked == ["prod.invalid:5432", "prod.invalid:8000"]
    assert [proxy.name for proxy in server.proxies] == ["staging.invalid:5432", "localhost:5432"]
