"""A loopback HTTP proxy that injects delays and faults, and records requests. The tests use it too."""

import contextlib
import re
import socket
import socketserver
import struct
import threading
import time
from typing import NamedTuple

SLOW_DOWN_BODY = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
FAULTS = ("throttle", "500", "reset", "short body", "short range", "stall")
_CHUNK_BYTES = 1 << 20


class RecordedRequest(NamedTuple):
    method: str
    target: str
    body_bytes: int  # of the response


def _read_head(stream):
    lines = []
    while (line := stream.readline()) not in (b"", b"\r\n"):
        lines.append(line)
    return b"".join(lines)


def _get_header(head, name):
    match = re.search(rb"(?im)^%s: *(.*?)\r$" % name, head)
    return match and match[1]


def _read_body(stream, head, length):
    """Yields the raw body in chunks. `length` applies if `head` has no Content-Length."""
    if _get_header(head, b"transfer-encoding"):
        size = 1
        while size:
            size = int((line := stream.readline()).split(b";")[0], 16)
            yield line + stream.read(size + 2)
        return
    remaining_bytes = int(_get_header(head, b"content-length") or length)
    while remaining_bytes and (chunk := stream.read1(min(remaining_bytes, _CHUNK_BYTES))):
        remaining_bytes -= len(chunk)
        yield chunk


class _ProxyRequestHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    _upstream = None

    def handle(self):
        with contextlib.suppress(OSError):
            while (head := _read_head(self.rfile)) and self._handle_request(head):
                pass
        self._close_upstream()

    def _close_upstream(self):
        if self._upstream:
            self._upstream_reader.close()
            self._upstream.close()
        self._upstream = None

    def _handle_request(self, head):
        """Handles one request. Returns False to close the connection."""
        proxy, (method, target) = self.server, head.decode().split()[:2]
        if _get_header(head, b"expect"):
            head = re.sub(rb"(?im)^expect:.*\n", b"", head)
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = b"".join(_read_body(self.rfile, head, 0))
        time.sleep(proxy.delay_seconds)
        if response := proxy.override_response(head.decode()):
            self.wfile.write(response)
            return True
        fault = proxy.select_fault(method, target)
        if fault == "stall":
            self.rfile.read(1)  # blocks until the client disconnects
            return False
        if fault == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.request.close()
            return False
        if fault == "throttle" or (fault or "").isdigit():
            status, text = (b"503", SLOW_DOWN_BODY) if fault == "throttle" else (fault.encode(), b"")
            response = b"HTTP/1.1 %s No\r\nContent-Length: %d\r\n\r\n" % (status, len(text))
            self.wfile.write(response + text * (method != "HEAD"))
            return True
        if not self._upstream:
            self._upstream = socket.create_connection(("127.0.0.1", proxy.upstream_port))
            self._upstream_reader = self._upstream.makefile("rb")
        self._upstream.sendall(head + b"\r\n" + body)
        return self._forward_response(method, target, fault)

    def _forward_response(self, method, target, fault):
        if not (head := _read_head(self._upstream_reader)):
            return False
        is_empty = method == "HEAD" or head.split()[1] in (b"204", b"304")
        chunks = () if is_empty else _read_body(self._upstream_reader, head, 1 << 60)
        is_truncated = fault == "short body" or (fault == "short range" and head.split()[1] == b"206")
        if is_truncated:
            body = b"".join(chunks)
            chunks = [body[: len(body) // 2]]
            if fault == "short range":  # a well-formed response that is shorter than the requested range
                head = re.sub(rb"(?im)^(content-length): *\d+", rb"\1: %d" % len(chunks[0]), head)
        length = 0 if is_empty else int(_get_header(head, b"content-length") or 0)
        self.server.requests.append(RecordedRequest(method, target, length))
        self.wfile.write(head + b"\r\n")
        for chunk in chunks:
            self.wfile.write(chunk)
        return not (
            is_truncated or head.startswith(b"HTTP/1.0") or _get_header(head, b"connection") == b"close"
        )


class FaultInjectingProxy(socketserver.ThreadingTCPServer):
    """Forwards requests to the loopback port `upstream` after `delay` seconds.

    `select_fault(method, target)` returns None, one of FAULTS, or an HTTP status as a string.
    `override_response(head)` is called first, and may return a complete response to send instead of the
    server's.
    """

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, upstream, delay=0.0):
        super().__init__(("127.0.0.1", 0), _ProxyRequestHandler)
        self.upstream_port, self.delay_seconds, self.requests = upstream, delay, []
        self.select_fault = lambda *_: None
        self.override_response = lambda _: None
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def get_response_sizes(self, suffix):
        """Returns the response size of each GET request whose path ends with `suffix`."""
        return [
            size
            for method, target, size in self.requests
            if method == "GET" and target.partition("?")[0].endswith(suffix)
        ]

    def server_close(self):
        self.shutdown()
        super().server_close()
