"""An ordered stream of control messages between two ranks.

Tensors travel through torch.distributed. Control messages use a plain socket, because it can be
polled, can be waited on without a timeout, and closes when the process at its other end dies.
"""

import os
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from queue import Queue

LENGTH = struct.Struct("<Q")
SPIN_SECONDS = 0.002
"""A receiver spins through the gap between two steps: waking up costs more than a small layer."""
KEEPALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}
"""With these, a host that vanishes without closing its sockets is noticed after 8 seconds."""


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._incoming = select.poll()
        self._incoming.register(connection, select.POLLIN)
        self._unsent: Queue[bytes | None] | None = None

    def fileno(self) -> int:
        return self._socket.fileno()

    def keep_alive(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: bytes) -> None:
        """Never blocks, or two ranks that send each other large messages would deadlock."""
        rest = LENGTH.pack(len(message)) + message
        if self._unsent is None or not self._unsent.unfinished_tasks:
            try:
                rest = rest[self._socket.send(rest, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                pass
            except OSError:
                return  # the rank is gone, which its lifeline reports
        if rest:
            if self._unsent is None:
                self._unsent = Queue()
                threading.Thread(target=self._drain, args=[self._unsent], daemon=True).start()
            self._unsent.put(rest)

    def has_message(self) -> bool:
        """Also true if the connection has closed, in which case `receive` raises."""
        return bool(self._incoming.poll(0))

    def receive(self) -> bytes:
        deadline = time.monotonic() + SPIN_SECONDS
        while not self.has_message() and time.monotonic() < deadline:
            os.sched_yield()
        return self._read(*LENGTH.unpack(self._read(LENGTH.size)))

    def cut(self) -> None:
        """Shuts the link down, from any thread. A receiver at either end gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        if self._unsent is not None:
            self._unsent.put(None)
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("another rank has closed its connection")
            data += piece
        return data

    def _drain(self, unsent: "Queue[bytes | None]") -> None:
        with suppress(OSError):
            for data in iter(unsent.get, None):
                self._socket.sendall(data)
                unsent.task_done()
