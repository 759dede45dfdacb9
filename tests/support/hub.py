"""A model hub on loopback, whose every repository holds the same files."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving_hub(folder, files):
    """Yields the variables that lead to it, and the list of the paths that it was asked for."""
    asked = []
    listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name = self.path.rpartition("/")[2]
            body = json.dumps(listing).encode() if "/api/" in self.path else files[name]
            self.send_response(200)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        places = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(folder / "hf"))
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", **places}, asked
        finally:
            server.shutdown()
