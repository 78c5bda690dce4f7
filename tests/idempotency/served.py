"""Serves one application from forked processes, one to a port: `python -m ... URL FOLDER PORT...`.

The ports speak WSGI and ASGI by turns.
"""

import os
import signal
import sys
import time
from pathlib import Path

import uvicorn
from werkzeug.serving import make_server

from seawall import idempotency
from seawall.durable import Store
from tests.durable.support import effect
from tests.idempotency.sites import Site, charge
from tests.support.processes import wait_until


def main(url, folder, *ports):
    store = Store(url)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def handle(path, body):
        claim = idempotency.current()
        if path == "die-before-commit":
            return charge(store, claim.key, (lambda: None) if claim.resumed else die)
        if path == "die-after-commit":
            return charge(store, claim.key) and die()
        with store.engine.begin() as tx:
            tx.execute(effect(claim.key))
        if path == "held":
            wait_until(Path(folder, "go on").exists)
        else:
            time.sleep(float(path))
        return str(os.getpid()).encode(), 201, []

    sites = {protocol: Site(protocol, store, handle, atomic="/die*") for protocol in ("asgi", "wsgi")}
    # So that the children inherit threads that are dead, and connections that are not theirs.
    sites["wsgi"].post("before-the-fork", path="/0")
    for number, port in enumerate(map(int, ports)):
        if os.fork() == 0:
            if number % 2 == 0:
                make_server("127.0.0.1", port, sites["wsgi"].app, threaded=True).serve_forever()
            uvicorn.run(sites["asgi"].app, port=port, log_level="warning")
            return
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
