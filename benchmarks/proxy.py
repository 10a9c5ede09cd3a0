"""A proxy on loopback that counts S3's requests, and can spoil them."""

import contextlib
import re
import select
import socket
import socketserver
import threading
from typing import Literal, TypeAlias

Fault: TypeAlias = Literal["errors", "resets", "lost replies", "cut replies", "timeouts"]
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1\.1\r\n")
_BODY = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_BUSY = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(_BODY)


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int, host: str = "127.0.0.1") -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.store, self.url = (host, port), f"http://127.0.0.1:{self.server_address[1]}"
        self.fault: Fault | None = None
        self.requests = self.spoiled = self.bytes = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Relay(socketserver.BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        with contextlib.suppress(OSError), socket.create_connection(self.server.store) as store:
            for end in (self.request, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(self.request, store)

    def _relay(self, client: socket.socket, store: socket.socket) -> None:
        proxy, fault = self.server, None
        while data := (source := select.select([client, store], [], [])[0][0]).recv(2**20):
            proxy.bytes += len(data)
            if source is client and _REQUEST.match(data):
                fault = fault or proxy.fault
                proxy.requests += 1
                proxy.spoiled += fault is not None
            if source is client and fault in ("errors", "resets"):
                client.sendall(_BUSY + _BODY if fault == "errors" else b"")
                return
            is_reply = source is store and not data.startswith(b"HTTP/1.1 100")
            if is_reply and fault in ("lost replies", "cut replies"):
                client.sendall(data[:-3] if fault == "cut replies" else b"")
                return
            if fault != "timeouts":
                (store if source is client else client).sendall(data)
