import functools
import shutil
from types import SimpleNamespace

import pytest

from seawall._util import clock, events
from seawall.durable import Store, metadata
from seawall.durable._db.schema import VERSION, versions
from seawall.durable._worker import handler_runner, verdicts
from tests.durable.support import tables
from tests.support.databases import KINDS, fresh_database, quick_to_connect, shared_server


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def empty_url(kind, tmp_path):
    with fresh_database(kind, tmp_path) as url:
        yield quick_to_connect(url)


@functools.cache
def _migrated(kind, folder):
    """One store of each kind for the process. Making the tables would take longer than most tests do."""
    url = f"sqlite:///{folder}/migrated.db" if kind == "sqlite" else shared_server(kind).create_database()
    store = Store(quick_to_connect(url))
    store.migrate()
    tables.create_all(store.engine)
    store.close()
    return store


@pytest.fixture
def url(kind, tmp_path, tmp_path_factory):
    """A database with the store's tables and `effects`, all empty. A test that makes tables takes `empty_url`."""
    shared = _migrated(kind, tmp_path_factory.getbasetemp())
    if kind == "sqlite":
        yield f"sqlite:///{shutil.copy(shared.engine.url.database, tmp_path / 'test.db')}"
        return
    yield shared.engine.url.render_as_string()
    shared_server(kind).end_sessions(shared.engine.url.database)
    with shared.engine.begin() as tx:
        for table in (*reversed(metadata.sorted_tables), *tables.sorted_tables):
            tx.execute(table.update().values(version=VERSION) if table is versions else table.delete())
    shared.close()


@pytest.fixture
def new_store(url):
    """Makes stores on one database, as separate processes would."""
    made = []

    def make(database=url, **settings):
        made.append(Store(database, **settings))
        return made[-1]

    yield make
    for store in made:
        store.close()


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def emitted():
    seen = []
    unsubscribe = events.subscribe(seen.append)
    yield seen
    unsubscribe()


@pytest.fixture
def whole_backoffs(monkeypatch):
    """Jitter could otherwise bring a retry forward from an hour to a moment."""
    monkeypatch.setattr(verdicts, "random", SimpleNamespace(random=lambda: 1))


@pytest.fixture
def overrun(monkeypatch):
    """Stops the clock of handlers' timeouts. Calling this makes the attempts that are running overrun theirs."""
    times = [clock.real_now()]
    monkeypatch.setattr(handler_runner, "clock", SimpleNamespace(real_now=lambda: times[-1]))
    return lambda: times.append(times[-1] + 3600)
