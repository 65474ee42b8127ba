"""Servers that stand between a client and the built-in store: a TLS front, and a proxy."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections import Counter


class _Relay(contextlib.AbstractContextManager):
    """Listens on one port of each of `addresses`, in a thread of its own."""

    def __init__(self, addresses):
        self.connections, self.sent = Counter(), Counter()  # by the address that was called
        self._clients, self.port = set(), 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._servers = [self._call(self._listen(address)) for address in addresses]

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self, address):
        server = await asyncio.start_server(self._accept, address, self.port)
        self.port = server.sockets[0].getsockname()[1]
        return server

    async def _accept(self, reader, writer):
        address = writer.get_extra_info("sockname")[0]
        self.connections[address] += 1
        self._clients.add(writer)
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await self.serve(address, reader, writer)
        finally:
            self._clients.discard(writer)
            writer.close()

    async def forward(self, address, reader, writer, port, alter=bytes):
        """Until either side closes."""

        async def copy(source, sink, is_answer):
            with contextlib.suppress(OSError):
                while data := await source.read(1 << 18):
                    self.sent[address] += len(data) * is_answer
                    sink.write(alter(data) if is_answer else data)
                    await sink.drain()
            sink.close()

        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, requests, False), copy(answers, writer, True))

    def hang_up(self, last_words=b"", *, abruptly=False):
        """On every open connection."""

        async def hang_up():
            for writer in list(self._clients):
                writer.write(last_words)
                (writer.transport.abort if abruptly else writer.close)()

        self._call(hang_up())

    def __exit__(self, *_):
        async def stop():
            for server in self._servers:
                server.close()
            for writer in list(self._clients):
                writer.transport.abort()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._call(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class TlsFront(_Relay):
    """HTTPS for the plain server on `upstream_port`. `faults` gives an address one of these.

    silent: never shake hands; mute: never answer a request; error: answer 500 to each;
    cut: close on each request.
    """

    def __init__(self, upstream_port, certificate, addresses=("127.0.0.1",)):
        self.faults, self.names, self.upstream_port = {}, set(), upstream_port
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = lambda _, name, __: self.names.add(name)
        certificate.configure_cert(self.context)
        super().__init__(addresses)

    async def serve(self, address, reader, writer):
        fault = self.faults.get(address)
        if fault == "silent":
            await reader.read()
            return
        await writer.start_tls(self.context)
        if fault is None:
            await self.forward(address, reader, writer, self.upstream_port)
        while fault and await reader.readuntil(b"\r\n\r\n") and fault != "cut":
            if fault == "error":
                writer.write(b"HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n")


class TunnelProxy(_Relay):
    """Answers CONNECT with `status`, and leads every tunnel to that port of 127.0.0.1."""

    def __init__(self):
        self.requests, self.status, self.alter = [], 200, bytes
        super().__init__(["127.0.0.1"])

    async def serve(self, address, reader, writer):
        self.requests.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(f"HTTP/1.1 {self.status} So be it\r\n\r\n".encode())
        if self.status == 200:
            port = int(head.split()[1].rpartition(":")[2])
            await self.forward(address, reader, writer, port, self.alter)


def resolve(monkeypatch, names):
    """Give `names` their addresses. No other name resolves, so nothing leaves this machine."""
    real = socket.getaddrinfo

    def getaddrinfo(host, port, *_, **__):
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [found for at in names.get(host, [host]) for found in real(at, port, **numeric)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
