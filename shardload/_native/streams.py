"""Bytes over a socket that never blocks: as they are, or through Python's own TLS."""

import ctypes
import select
import socket
import ssl
from collections.abc import Callable

# It keeps the interpreter lock, or a busy thread would delay each of dozens of closes by 5 ms.
_close = ctypes.PyDLL(None)["close"]


class Stream:
    """Each call does what it can at once. Subclasses add TLS."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        # The poll event without which the last call could do no more; 0 if it need not wait.
        self.blocked_on = 0

    def fileno(self) -> int:
        return self._sock.fileno()

    def handshake(self) -> None:
        """Call until it is not blocked."""

    def send(self, data: memoryview) -> int:
        """After a call that was blocked, the next must offer the same bytes."""
        try:
            self.blocked_on = 0
            return self._sock.send(data)
        except BlockingIOError:
            self.blocked_on = select.POLLOUT
            return 0

    def receive(self, buffer: memoryview) -> int:
        """As much as has arrived. Nothing, without being blocked, is the end of the stream."""
        try:
            count = self._sock.recv_into(buffer)
        except BlockingIOError:
            self.blocked_on = select.POLLIN
            return 0
        self.blocked_on = select.POLLIN if 0 < count < len(buffer) else 0
        return count

    def close(self) -> None:
        _close(self._sock.detach())


class PythonTlsStream(Stream):
    """For machines without a libssl. It takes the interpreter lock for each 16 KiB record."""

    _sock: ssl.SSLSocket

    def __init__(self, context: ssl.SSLContext, sock: socket.socket, host: str) -> None:
        # Wrapping takes over a descriptor, and the caller still sets options through its own.
        self._plain = sock
        super().__init__(
            context.wrap_socket(sock.dup(), server_hostname=host, do_handshake_on_connect=False)
        )

    def handshake(self) -> None:
        self._try(self._sock.do_handshake)

    def send(self, data: memoryview) -> int:
        return self._try(self._sock.send, data)

    def receive(self, buffer: memoryview) -> int:
        done, size = 0, len(buffer)
        while done < size and (count := self._try(self._sock.read, size - done, buffer[done:])):
            done += count
        return done

    def _try(self, call: Callable[..., object], *arguments: object) -> int:
        try:
            self.blocked_on = 0
            count = call(*arguments)
            return count if isinstance(count, int) else 0
        except ssl.SSLWantReadError:
            self.blocked_on = select.POLLIN
        except ssl.SSLWantWriteError:
            self.blocked_on = select.POLLOUT
        return 0

    def close(self) -> None:
        self._sock.close()
        self._plain.close()
