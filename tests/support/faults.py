"""A proxy in front of a real S3 server that spoils the exchanges which a test chooses."""

import http.client
import random
import threading
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from .servers import QuietHandler, serving

KINDS = ("fail", "throttle", "stall", "truncate", "corrupt", "lose")
_REFUSALS = {
    "conflict": (409, "ConditionalRequestConflict"),
    "deny": (403, "AccessDenied"),
    "fail": (500, "InternalError"),
    "throttle": (503, "SlowDown"),
}


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    is_conditional: bool


class Proxy:
    """`choose` gets each request, may block, and returns None or a fault.

    Besides `KINDS` and the refusals, "ignore" drops a write's condition.
    """

    def __init__(self, upstream):
        self.upstream = urlsplit(upstream).netloc
        self.choose = lambda request: None
        self.requests = []
        self.stall_seconds = 120
        self.closing = threading.Event()

    def at_random(self, seed, share):
        draws = random.Random(seed)
        self.choose = lambda _: draws.choice(KINDS) if draws.random() < share else None

    def count(self, method, text):
        return sum(each.method == method and text in each.path for each in self.requests)


@contextmanager
def proxy(upstream):
    state = Proxy(upstream)
    with serving(type("Handler", (_Handler,), {"proxy": state})) as state.url:
        try:
            yield state
        finally:
            state.closing.set()


class _Handler(QuietHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # the client may have been killed
            super().handle()

    def do_GET(self):
        length = int(self.headers["Content-Length"] or 0)
        if len(body := self.rfile.read(length)) < length:
            return
        conditions = {"If-Match", "If-None-Match"} & set(self.headers)
        request = Request(self.command, unquote(self.path), self.headers["Range"], bool(conditions))
        self.proxy.requests.append(request)
        fault = self.proxy.choose(request)
        if fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            return self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        if fault == "ignore":
            headers = {name: headers[name] for name in headers.keys() - conditions}
            headers = _signed_again(self.command, self.path, headers, body)
        with closing(http.client.HTTPConnection(self.proxy.upstream)) as connection:
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            content = reply.read()
        self._answer(reply, content, fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _answer(self, reply, content, fault):
        self.close_connection = fault in ("lose", "stall", "truncate")
        if fault == "lose":
            return
        headers = {"Content-Length": len(content), "ETag": reply.headers["ETag"]}
        middle = len(content) // 2
        if fault == "corrupt" and content:
            content = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        if fault != "stall" or content:
            self.reply(
                reply.status, content[:middle] if self.close_connection else content, headers
            )
        if fault == "stall":
            self.proxy.closing.wait(self.proxy.stall_seconds)


def _signed_again(method, path, headers, body):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    from .servers import ACCESS_KEY, SECRET_KEY

    request = AWSRequest(method, f"http://{headers['Host']}{path}", headers, body)
    S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)
