"""After a failover the old server keeps its connections open, and refuses every write on them."""

from tests.durable.support import on_servers
from tests.idempotency.sites import refusal


@on_servers
def test_the_middleware_drops_its_connections_to_a_demoted_server(new_site, store):
    site, pool = new_site(), store._database.bookkeeping
    site.keys.renewer._purge_at = float("inf")
    postgresql = store._database.dialect == "postgresql"
    connections = [pool.connect() for _ in range(4)]
    for each in connections:
        each.exec_driver_sql(
            "SET default_transaction_read_only = on" if postgresql else "SET SESSION TRANSACTION READ ONLY"
        )
        each.close()
    assert refusal(site.post()) == (503, "keys_unavailable")
    assert [site.post(key).status_code for key in "kabcd"] == [201] * 5
