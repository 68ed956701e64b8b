"""An emulator of Google Cloud Storage, with the generations that it lacks added in front."""

import http.client
import json
import re
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

from .servers import BUCKET, QuietHandler, free_ports, serving


@contextmanager
def storage():
    """Runs the emulator, and yields its `url` and `refusals`, the next requests' statuses."""
    from gcp_storage_emulator.server import create_server

    (port,) = free_ports(1)
    state, turn = SimpleNamespace(refusals=[], credentials=set()), threading.Lock()

    def ask(method, path, body=None, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.read(), dict(reply.getheaders())

    def generation(name):
        status, body, _ = ask("GET", f"/storage/v1/b/{BUCKET}/o/{quote(name, safe='')}")
        return str(json.loads(body)["generation"]) if status == 200 else "0"

    class Front(QuietHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            state.credentials.add(self.headers["Authorization"])
            wanted = parse_qs(urlsplit(self.path).query).get("ifGenerationMatch")
            with turn:
                if state.refusals and "/o" in self.path:  # the client also asks about the bucket
                    return self.reply(state.refusals.pop(0), b"{}")
                # The later requests of a resumable upload are PUTs, which name no object.
                if wanted and self.command == "POST":
                    name = json.loads(re.search(rb"\{.*?\}", body)[0])["name"]
                    if [generation(name)] != wanted:
                        return self.reply(412, b"{}")
                status, content, headers = ask(self.command, self.path, body, self.headers)
                if self.path.startswith("/download/"):
                    name = unquote(urlsplit(self.path).path.partition("/o/")[2])
                    headers["X-Goog-Generation"] = generation(name)
            self.reply(
                status, content, {k: v for k, v in headers.items() if k not in ("Date", "Server")}
            )

        do_POST = do_PUT = do_DELETE = do_GET

    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET)
    emulator.start()
    try:
        with serving(Front) as state.url:
            yield state
    finally:
        emulator.stop()
