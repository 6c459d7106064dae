"""A loopback server that speaks just enough of both hubs' protocols for their real clients."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

MODEL = "acme/tiny-1.5"


class HubDouble(ThreadingHTTPServer):
    """Serves one model. A test sets the attributes to make it misbehave."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = dict(files)
        self.changed = {}  # When each file was last pushed.
        self.listings = 0
        self.downloads = []
        self.silent = False
        self.delay = 0
        self.listing_status = 200
        self.listing_body = None
        self.download_status = 200
        self.breaks_off = None  # The file whose download dies half way.
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def push(self, name, content):
        self.files[name], self.changed[name] = content, time.time()

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        if url.path == f"/api/models/{MODEL}":
            siblings = [{"rfilename": name} for name in hub.files]
            self.send_listing({"id": MODEL, "sha": hub.commit, "siblings": siblings})
        elif url.path == f"/api/v1/models/{MODEL}/repo/files":
            self.send_listing({"Data": {"Files": [self.describe(name) for name in hub.files]}})
        elif url.path.startswith(f"/{MODEL}/resolve/"):
            self.send_file(url.path.split("/", 5)[-1])
        elif url.path == f"/api/v1/models/{MODEL}/repo":
            self.send_file(parse_qs(url.query)["FilePath"][0])
        else:
            self.send(404, b"{}")

    def do_HEAD(self):
        self.do_GET()

    def describe(self, name):
        content = self.server.files[name]
        return {
            "Path": name,
            "Size": len(content),
            "Sha256": hashlib.sha256(content).hexdigest(),
            "CommittedDate": self.server.changed.get(name, 1),
        }

    def send_listing(self, listing):
        hub = self.server
        hub.listings += 1
        if not hub.stopping.wait(None if hub.silent else hub.delay):
            body = hub.listing_body or json.dumps(listing).encode()
            self.send(hub.listing_status, body, {"X-HF-Warning": f"Log in ({hub.url})."})

    def send_file(self, name):
        hub = self.server
        if hub.download_status != 200 or name not in hub.files:
            self.send(hub.download_status if name in hub.files else 404, b"{}")
            return
        if self.command == "GET":
            hub.downloads.append(name)
        content = hub.files[name]
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": hub.commit}
        self.send(200, content, headers, half=name == hub.breaks_off)

    def send(self, status, body, headers=None, half=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if half else body)

    def log_message(self, *args):
        """Stderr belongs to the code under test."""
