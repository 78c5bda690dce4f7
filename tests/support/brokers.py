"""Brokers of the tests' own, on loopback. Use one in a `with`. It has a `.url`, and can be killed and restarted."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from tests.support.processes import Server, accepts, free_port, program, wait_until
from tests.support.redis_server import redis_server

PASSWORD = "s3cret-pa55"


class RabbitMQServer(Server):
    """A node with its own port mapper, cookie and files."""

    def __init__(self, folder, config=""):
        folder, port, mapper_port = Path(folder), free_port(), free_port()
        # The one on the PATH is Debian's wrapper, which changes to the system's user and folders.
        script = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
        script = script if script.exists() else program("rabbitmq-server", package="rabbitmq-server")
        epmd = [program("epmd", package="rabbitmq-server"), "-address", "127.0.0.1", "-port", mapper_port]
        self.mapper = Server(epmd, mapper_port)
        login = f"default_user = seawall\ndefault_pass = {PASSWORD}"
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{port}\n{login}\n{config}\n")
        (folder / "plugins").write_text("[].")
        (folder / "env.conf").touch()
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": mapper_port,
            "RABBITMQ_NODENAME": f"seawall{port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": folder / "env.conf",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": folder / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder / "log",
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false "
                "-kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        environment = {name: str(value) for name, value in environment.items()}
        super().__init__([script], port, start_timeout=150, env=environment, cwd=folder)
        self.url = f"amqp://seawall:{PASSWORD}@127.0.0.1:{port}/"

    def kill(self):
        super().kill()
        wait_until(lambda: not accepts(self.port), what="the node to end")  # it is the script's child

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.mapper)
            self.start()
            undo.pop_all()
        return self

    def __exit__(self, *exception):
        super().__exit__()
        self.mapper.__exit__()


def nats_server(folder, *options):
    port = free_port()
    command = [program("nats-server", package="nats-server"), "--addr", "127.0.0.1", "--port", port, *options]
    server = Server([*command, "--jetstream", "--store_dir", folder, "--user", "seawall", "--pass", PASSWORD], port)
    server.url = f"nats://seawall:{PASSWORD}@127.0.0.1:{port}"
    return server


@contextlib.contextmanager
def nats_cluster(folder):
    """Three servers, by name."""
    routes = {name: f"nats://127.0.0.1:{free_port()}" for name in "abc"}
    shared = ["--cluster_name", "tests", "--routes", ",".join(routes.values())]
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(nats_server(Path(folder) / name, "--name", name, "--cluster", route, *shared))
            for name, route in routes.items()
        }


def durable_redis_server(folder):
    server = redis_server(folder, "--appendonly", "yes", "--requirepass", PASSWORD)
    server.url = server.url.replace("//", f"//:{PASSWORD}@")
    return server


class KafkaMock(Server):
    """librdkafka's mock cluster, in a process of its own. Its log is in memory, so `kill` only closes its sockets."""

    def __init__(self, folder):
        self.note = Path(folder) / "port"
        command = [sys.executable, Path(__file__).with_name("kafka_mock.py"), self.note]
        super().__init__(command, None, ready=self.note.exists)

    def start(self):
        if self.process is None:
            super().start()
            self.port = int(self.note.read_text())
            self.url = f"kafka://127.0.0.1:{self.port}"
        else:
            self.signal(signal.SIGUSR2)
        wait_until(lambda: accepts(self.port), what="the mock broker to listen")
        return self

    def kill(self):
        if self.port is None:
            return super().kill()
        self.signal(signal.SIGUSR1)
        wait_until(lambda: not accepts(self.port), what="the mock broker to go down")

    def __exit__(self, *exception):
        self.port = None
        super().__exit__()


@contextlib.contextmanager
def frozen(server):
    """The server keeps its connections and answers nothing."""
    server.signal(signal.SIGSTOP)
    try:
        # Until one thread has taken the signal, the others run on.
        wait_until(lambda: not {"R", "S"} & set(_thread_states(server.process.pid)), what="the server to stop")
        yield
    finally:
        server.signal(signal.SIGCONT)


def _thread_states(group):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended
            if os.getpgid(int(process.name)) == group:
                yield from (stat.read_text().rpartition(")")[2].split()[0] for stat in process.glob("task/*/stat"))
