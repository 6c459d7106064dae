"""A loopback server that speaks just enough of both hubs' protocols for their real clients."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "acme/tiny-1.5"


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class HubDouble(ThreadingHTTPServer):
    """Serves one model. A test sets the attributes to make it misbehave."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = dict(files)
        self.branches = {}  # The files of each branch other than the default.
        self.changed = {}  # When each file was last pushed.
        self.listings = 0
        self.downloads = []
        self.silent = False
        self.delay = 0
        self.listing_status = 200
        self.listing_body = None
        self.rate_limited = 0  # How many listings are refused before one is answered.
        self.before_download = lambda name: None
        self.download_status = 200
        self.breaks_off = None  # The file whose download dies half way.
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def commit(self):
        return commit_of(self.files)

    def files_at(self, revision):
        if revision in ("main", "master"):
            return self.files
        commits = {commit_of(files): files for files in (self.files, *self.branches.values())}
        return (self.branches | commits).get(unquote(revision))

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
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        named = re.search(r"/(?:revision|resolve)/([^/]+)", url.path)
        files = self.server.files_at(named[1] if named else query.get("Revision", "main"))
        if files is None:
            self.send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        # There is no tree listing, as on some mirrors of Hugging Face.
        elif url.path.partition("/revision/")[0] == f"/api/models/{MODEL}":
            siblings = [{"rfilename": name} for name in files]
            self.send_listing({"id": MODEL, "sha": commit_of(files), "siblings": siblings})
        elif url.path == f"/api/v1/models/{MODEL}/repo/files":
            listed = [
                one
                for one in files.items()
                if "/" not in one[0] or query.get("Recursive") == "True"
            ]
            self.send_listing({"Data": {"Files": [self.describe(*one) for one in listed]}})
        elif url.path.startswith(f"/{MODEL}/resolve/"):
            self.send_file(url.path.split("/", 5)[-1], files)
        elif url.path == f"/api/v1/models/{MODEL}/repo":
            self.send_file(query["FilePath"], files)
        else:
            self.send(404, b"{}")

    def do_HEAD(self):
        self.do_GET()

    def describe(self, name, content):
        return {
            "Path": name,
            "Size": len(content),
            "Sha256": hashlib.sha256(content).hexdigest(),
            "CommittedDate": self.server.changed.get(name, 1),
        }

    def send_listing(self, listing):
        hub = self.server
        hub.listings += 1
        if hub.listings <= hub.rate_limited:
            self.send(429, b"{}", {"Retry-After": 7})
        elif not hub.stopping.wait(None if hub.silent else hub.delay):
            body = hub.listing_body or json.dumps(listing).encode()
            self.send(hub.listing_status, body, {"X-HF-Warning": f"Log in ({hub.url})."})

    def send_file(self, name, files):
        hub = self.server
        if hub.download_status != 200 or name not in files:
            self.send(hub.download_status if name in files else 404, b"{}")
            return
        if self.command == "GET":
            hub.downloads.append(name)
            hub.before_download(name)
        content = files[name]
        headers = {
            "ETag": f'"{hashlib.sha256(content).hexdigest()}"',
            "X-Repo-Commit": commit_of(files),
        }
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
