"""Carries connections between the machine's loopback and a node's network, which have no route to each other."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator

Dial = Callable[[socket.socket], socket.socket]  # Takes the accepted connection, and returns its other end.


@contextlib.contextmanager
def relay(listener: socket.socket, dial: Dial) -> Iterator[None]:
    """Joins each connection to the bound socket `listener` with the one that `dial` opens for it."""
    listener.listen()
    with listener:
        accepting = _in_background(_accept, listener, dial)
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # Unlike closing, this wakes the thread.
            accepting.join()


def http_connect(connect: Callable[[str, int], socket.socket]) -> Dial:
    """Dials as an HTTP proxy does, which is how an API server asks for a kubelet, a Pod or a webhook."""

    def dial(client: socket.socket) -> socket.socket:
        with client.makefile("rb", buffering=0) as request:
            _, target, _ = request.readline().decode().split()
            while request.readline().strip():
                pass  # The headers say nothing more.
        host, _, port = target.rpartition(":")
        server = connect(host, int(port))
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return server

    return dial


def _accept(listener: socket.socket, dial: Dial) -> None:
    with contextlib.suppress(OSError):  # The listener was shut down.
        while True:
            _in_background(_join, listener.accept()[0], dial)


def _join(client: socket.socket, dial: Dial) -> None:
    with client, contextlib.suppress(OSError, ValueError), dial(client) as server:
        answering = _in_background(_copy, server, client)
        _copy(client, server)
        answering.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        if target.family == socket.AF_INET:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(65536):
            target.sendall(chunk)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="relay", daemon=True)
    thread.start()
    return thread
