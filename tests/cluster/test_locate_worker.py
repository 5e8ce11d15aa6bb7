"""What a router makes of each kind of server that it may find at a worker's URL."""

import contextlib
import socketserver
import ssl
import threading

import pytest
import trustme

from baton.cluster.locate_worker import locate_worker
from baton.errors import SetupError
from baton.protocol.codec import Codec
from baton.protocol.messages import Located

SECRET = "a secret for tests"


def response(status=200, secret=SECRET, missing_bytes=0, headers=""):
    body = Codec(secret).encode(Located(port=7, is_encrypted=False, model="m"))
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body) + missing_bytes}\r\n\r\n".encode() + body


def locate(reply, tls=None):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                peer = tls.wrap_socket(self.request, server_side=True) if tls else self.request
                with peer, peer.makefile("rb") as request:
                    headers = dict(line.lower().partition(b":")[::2] for line in iter(request.readline, b"\r\n"))
                    request.read(int(headers[b"content-length"]))
                    peer.sendall(reply)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            return locate_worker(*server.server_address, SECRET)
        finally:
            server.shutdown()


def test_a_worker_is_found_with_or_without_tls():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("another.name").configure_cert(tls)
    assert locate(response()).port == locate(response(), tls).port == 7


def test_an_answer_that_is_cut_short_is_no_answer():
    assert locate(response(missing_bytes=1)) is None


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (response(404), "is not a `baton serve`"),
        (response(307, headers="Location: /join\r\n"), "is not a `baton serve`"),
        (b"SSH-2.0-server\r\n\r\n", "is not a `baton serve`"),
        (response(403, "another cluster's secret"), "cannot join"),
    ],
    ids=["no route", "redirect", "no HTTP", "another secret"],
)
def test_another_server_is_refused(reply, problem):
    with pytest.raises(SetupError, match=problem):
        locate(reply)
