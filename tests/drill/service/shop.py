"""A service with one worker. Usage: shop.py PORT PRICES-PORT [DAEMON-PID-FILE]"""

import http.server
import os
import socket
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

# The grandchild leaves the process group, as a daemon does.
if pid_file and os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        Path(*pid_file).write_text(f"{os.getpid()}\n")
        time.sleep(120)
    os._exit(0)
http.server.HTTPServer.request_queue_size = 128
http.server.HTTPServer(("127.0.0.1", int(port)), Shop).serve_forever()
