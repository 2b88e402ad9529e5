"""A loopback proxy in front of a test store. It counts requests, and misbehaves on demand."""

import base64
import hmac
import http.client
import json
import threading
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.services import azure


class Request(NamedTuple):
    kind: str
    """In S3's words: GET, HEAD, PUT, DELETE, LIST, or for an upload in parts START, PART, COMPLETE, ABORT."""
    key: str


def store_of(target):
    return "gcs" if "/storage/v1/" in target else "azure" if target.startswith(f"/{azure.ACCOUNT}/") else "s3"


def classify(method, target, headers):
    url = urlsplit(target)
    query = dict(parse_qsl(url.query, keep_blank_values=True))
    if "delimiter" in query or "list-type" in query:
        return Request("LIST", query.get("prefix", ""))
    if store_of(target) == "azure":
        kind = {"block": "PART", "blocklist": "COMPLETE"}.get(query.get("comp"), method)
        return Request(kind, unquote(url.path).split("/", 3)[-1])
    if store_of(target) == "gcs":
        if method == "PUT":
            last, total = headers["Content-Range"].partition("-")[2].split("/")
            return Request("COMPLETE" if int(last) + 1 == int(total) else "PART", query["name"])
        if method == "POST":
            return Request("START" if query["uploadType"] == "resumable" else "PUT", query["name"])
        return Request("HEAD" if method == "GET" and "alt" not in query else method, unquote(url.path.split("/")[-1]))
    if "uploads" in query or "uploadId" in query:
        kinds = {"POST": "COMPLETE" if "uploadId" in query else "START", "PUT": "PART", "DELETE": "ABORT"}
        method = kinds[method]
    return Request(method, unquote(url.path).lstrip("/").partition("/")[2])


def refuse(status, code):
    """Answer with an error in the store's own form, without asking the server."""

    def fault(forward):
        text, kind = f"<Error><Code>{code}</Code><Message>The proxy says so.</Message></Error>", "application/xml"
        if forward.store == "gcs":
            error = {"code": status, "message": "The proxy says so.", "errors": [{"reason": code}]}
            text, kind = json.dumps({"error": error}), "application/json"
        headers = [("Content-Length", str(len(text))), ("Content-Type", kind), ("x-ms-error-code", code)]
        return status, headers, text.encode()

    return fault


def answer(xml):
    return lambda forward: (200, [("Content-Length", str(len(xml.encode())))], xml.encode())


def lose_reply(forward):
    """The server carries the request out, and the client never hears."""
    forward()


def lose_request(forward):
    pass


def cut_short(forward):
    status, headers, body = forward()
    return status, [*headers, ("Connection", "close")], body[: len(body) // 2]


def ignore_condition(forward):
    return forward(unconditional=True)


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self._faults = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def on(self, kind, fault, times=1, key=""):
        """Let `fault(forward)` answer the next requests of this kind whose key holds `key`."""
        self._faults.append([kind, key, fault, times])

    def take_counts(self):
        with self._lock:
            taken, self.requests = self.requests, []
        return dict(Counter(request.kind for request in taken))

    def fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            for rule in self._faults:
                kind, key, fault, times = rule
                if times and kind == request.kind and key in request.key:
                    rule[3] -= 1
                    return fault
        return lambda forward: forward()

    def handle_error(self, request, client_address):
        """Clients are killed and hang up on purpose."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault_for(classify(self.command, self.path, self.headers))

        def forward(unconditional=False):
            return self.forward(body, unconditional)

        forward.store = store_of(self.path)
        reply = fault(forward)
        if reply is None:
            self.close_connection = True
            return
        status, headers, content = reply
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def forward(self, body, unconditional):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        if unconditional:
            self.path = self.path.replace("&ifGenerationMatch=0", "")
            if headers.pop("If-None-Match", None):
                sign = _sign_for_azure if store_of(self.path) == "azure" else _sign_for_s3
                headers = sign(self.command, f"http://{headers['Host']}{self.path}", headers, body)
        # Under load SeaweedFS may fail a request by itself, and the client is to see only a test's own faults.
        for _ in range(5):
            with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as connection:
                connection.request(self.command, self.path, body, headers)
                reply = connection.getresponse()
                content = reply.read()
            if reply.status != 500:
                break
        kept = [(name, value) for name, value in reply.getheaders() if name.lower() != "transfer-encoding"]
        if reply.getheader("Content-Length") is None:
            kept.append(("Content-Length", str(len(content))))
        return reply.status, kept, content

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def _sign_for_azure(method, url, headers, body):
    url, sent = urlsplit(url), {name.lower(): value for name, value in headers.items()}
    lines = [method, "", "", str(len(body) or ""), "", sent.get("content-type", ""), *[""] * 6]
    lines += [f"{name}:{value}" for name, value in sorted(sent.items()) if name.startswith("x-ms-")]
    lines += [f"/{azure.ACCOUNT}{url.path}", *(f"{name}:{value}" for name, value in sorted(parse_qsl(url.query)))]
    signature = base64.b64encode(hmac.digest(azure.SECRET, "\n".join(lines).encode(), "sha256")).decode()
    return headers | {"Authorization": f"SharedKey {azure.ACCOUNT}:{signature}"}


def _sign_for_s3(method, url, headers, body):
    """The signature covers the condition, so a request without it needs a new one, with the test server's keys."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(Credentials("testing", "testing-secret"), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)
