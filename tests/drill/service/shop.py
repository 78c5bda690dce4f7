"""A service with one worker. Usage: shop.py PORT PRICES-PORT [DAEMON-PID-FILE]"""

import http.server
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

port, prices, *pid_file = sys.argv[1:]


class Shop(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/price":
            urllib.request.urlopen(f"http://localhost:{prices}/").close()
        if self.path == "/fragile" and socket.socket().connect_ex(("127.0.0.1", int(prices))):
            os._exit(7)
        self.send_response(404 if self.path == "/missing" else 200)
        self.end_headers()
        self.wfile.write(b"fine")


# This is how `seawall run` warns of what it cannot cover.
if "seawall.auto" in os.environ.get("SEAWALL_STARTUP_HOOKS", ""):
    print("seawall[1]: started under it", flush=True)


def leave_the_group(leave):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        leave()
        os.write(writer, b"left")
        time.sleep(120)
        os._exit(0)
    os.read(reader, 4)
    return pid


if pid_file:
    daemons = [leave_the_group(leave) for leave in (os.setsid, os.setpgrp, lambda: os.setpgid(0, 0))]
    daemons.append(subprocess.Popen(["sleep", "120"], start_new_session=True).pid)
    Path(*pid_file).write_text(" ".join(map(str, daemons)))
http.server.HTTPServer.request_queue_size = 128
http.server.HTTPServer(("127.0.0.1", int(port)), Shop).serve_forever()
