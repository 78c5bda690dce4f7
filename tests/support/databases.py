"""PostgreSQL and MariaDB servers of the tests' own, which may be killed and started again.

Most tests want only an empty database, on a server that the test process shares:

    @pytest.fixture(params=KINDS)
    def url(request, tmp_path):
        with fresh_database(request.param, tmp_path) as url:
            yield url

A test that kills its server takes one to itself: `with PostgreSQL() as server`, then `server.create_database()`.
"""

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import sqlalchemy as sa

from tests.support.processes import Server, free_port, program

KINDS = ("sqlite", "postgresql", "mariadb")


def quick_to_connect(url):
    """PyMySQL spends 60 ms on each connection loading the system's certificates. Other drivers lack this setting."""
    return f"{url}?ssl_disabled=true" if url.startswith("mysql+pymysql") else url


class _Database(Server):
    """Keeps its files in a folder of its own, because a server that drops root cannot enter pytest's."""

    def __init__(self, options=()):
        self.port, self.names = free_port(), (f"test_{number}" for number in itertools.count())
        self.folder = Path(tempfile.mkdtemp(prefix="seawall-db-"))
        self.data = self.folder / "data"
        popen = {"cwd": self.folder}
        try:
            if os.geteuid() == 0:
                shutil.chown(self.folder, "nobody")
                popen["user"] = "nobody"
            install, command = self.commands()
            done = subprocess.run([str(word) for word in install], capture_output=True, text=True, **popen)
            assert done.returncode == 0, done.stdout + done.stderr
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        super().__init__([*command, *options], self.port, ready=self.answers, start_timeout=120, **popen)
        home = quick_to_connect(self.url(self.home))
        self.admin = sa.create_engine(home, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")

    def url(self, database):
        return f"{self.login}@127.0.0.1:{self.port}/{database}"

    def execute(self, sql):
        with self.admin.connect() as connection:
            result = connection.exec_driver_sql(sql)
            return result.all() if result.returns_rows else None

    def answers(self):
        with contextlib.suppress(sa.exc.DBAPIError):
            return self.execute("SELECT 1")

    def create_database(self):
        """The URL of a new, empty database."""
        name = next(self.names)
        self.execute(self.create.format(name))
        return self.url(name)

    def restart(self):
        """Kill it without warning, and wait until it has recovered."""
        self.kill()
        self.start()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        shutil.rmtree(self.folder, ignore_errors=True)


class PostgreSQL(_Database):
    """Without `fsync`, commits still outlive a kill of the server, though not of the machine."""

    login, home, create = "postgresql+psycopg://postgres", "postgres", "CREATE DATABASE {}"
    quit_signal = "QUIT"

    def __init__(self, *options, fsync=False):
        super().__init__([*([] if fsync else ["-c", "fsync=off", "-c", "full_page_writes=off"]), *options])

    def commands(self):
        initdb, postgres = (program(name, package="postgresql") for name in ("initdb", "postgres"))
        return (
            [initdb, "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"],
            [postgres, "-D", self.data, "-h", "127.0.0.1", "-p", self.port, "-k", "", "-c", "max_connections=200"],
        )

    def kill(self):
        # Each backend has a process group of its own. SIGQUIT has the postmaster end them all with no checkpoint,
        # so the next start recovers as from a crash.
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGQUIT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        super().kill()

    def end_sessions(self, name):
        self.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")

    def drop_database(self, name):
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")


class MariaDB(_Database):
    login, home, create = "mysql+pymysql://root", "mysql", "CREATE DATABASE {} CHARACTER SET utf8mb4"
    quit_signal = "KILL"

    def __init__(self, *options):
        super().__init__(options)

    def commands(self):
        install, server = (program(name, package="mariadb-server") for name in ("mariadb-install-db", "mariadbd"))
        shared = ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.folder}", "--innodb-log-file-size=16M"]
        quick = ["--innodb-flush-log-at-trx-commit=2", "--innodb-file-per-table=0", "--debug-no-sync"]
        address = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"]
        return (
            [install, *shared, *quick, "--auth-root-authentication-method=normal", "--skip-test-db"],
            [server, *shared, *quick, *address, "--skip-name-resolve"],
        )

    def end_sessions(self, name):
        for (session,) in self.execute(f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"):
            with contextlib.suppress(sa.exc.DBAPIError):
                self.execute(f"KILL {session}")

    def drop_database(self, name):
        self.end_sessions(name)
        self.execute(f"DROP DATABASE {name}")


SERVERS = {"postgresql": PostgreSQL, "mariadb": MariaDB}


@functools.cache
def shared_server(kind):
    """This process's server of that kind, started on first use. Do not kill it."""
    stack = contextlib.ExitStack()
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and stack.close())
    server = stack.enter_context(SERVERS[kind]())
    stack.enter_context(_ending_with_this_process(server))
    return server


@contextlib.contextmanager
def _ending_with_this_process(server):
    """`atexit` is not enough: pytest-xdist kills a worker that is slow to exit. The shell's input then ends."""
    script = 'read _; kill -s CONT -- "-$1"; kill -s "$2" -- "-$1"; sleep 2; rm -rf "$3"'
    command = ["sh", "-c", script, "sh", str(server.process.pid), server.quit_signal, server.folder]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet) as shell:
        try:
            yield
        finally:
            shell.kill()


@contextlib.contextmanager
def fresh_database(kind, folder):
    """The URL of an empty database, for a sync driver. SQLite's file goes in `folder`."""
    if kind == "sqlite":
        yield f"sqlite:///{folder}/test.db"
        return
    server = shared_server(kind)
    url = server.create_database()
    try:
        yield url
    finally:
        server.drop_database(sa.make_url(url).database)
