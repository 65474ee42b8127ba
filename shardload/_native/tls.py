"""TLS that decrypts a whole block into tensor memory in one call, without the interpreter lock."""

import ctypes
import errno
import functools
import ipaddress
import os
import select
import socket
import ssl
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import certifi

from shardload._base.config import KIB
from shardload._base.errors import ShardloadError
from shardload._base.text import printable
from shardload._native import libssl
from shardload._native.streams import PythonTlsStream, Stream

# Read from the socket at once. OpenSSL's own read-ahead moves its whole buffer for each record,
# and without either it makes two system calls for each.
_SOCKET_BUFFER_BYTES = 128 * KIB
# Encrypting or decrypting this little is quicker than getting the interpreter lock back.
_LOCKED_BYTES = 32 * KIB
_POLL_EVENTS = {ssl.SSL_ERROR_WANT_READ: select.POLLIN, ssl.SSL_ERROR_WANT_WRITE: select.POLLOUT}


class Trust(NamedTuple):
    """Where the trusted certificates are. With neither, no certificate is checked."""

    files: tuple[str, ...] = ()
    folder: str | None = None

    @classmethod
    def of(cls, verify: bool | str) -> "Trust":
        if isinstance(verify, str):
            return cls(folder=verify) if os.path.isdir(verify) else cls((verify,))
        if not verify:
            return cls()
        system = ssl.get_default_verify_paths()  # which follow SSL_CERT_FILE and SSL_CERT_DIR
        # SSL_CERT_DIR may list several folders, and then `capath` is None.
        folder = os.environ.get(system.openssl_capath_env, system.capath)
        return cls((*filter(None, [system.cafile]), certifi.where()), folder or None)

    @property
    def checks(self) -> bool:
        return bool(self.files or self.folder)


# Makes, for a socket and the name of its host, a stream that has yet to shake hands.
Wrap = Callable[[socket.socket, str], Stream]


def wrapper(verify: bool | str) -> Wrap:
    """The first call for each `verify` loads its certificates, which takes a while."""
    trust = Trust.of(verify)
    if library := libssl.load():
        return functools.partial(_LibsslStream, library, _libssl_context(trust), trust.checks)
    return functools.partial(PythonTlsStream, _python_context(trust))


def _python_defaults() -> ssl.SSLContext:
    context = ssl.create_default_context(capath=os.devnull)  # trusting nothing so far
    # Python 3.13 sets it. botocore and curl do not, and it refuses a CA from `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _unreadable(path: str) -> ShardloadError:
    return ShardloadError(
        f"the CA bundle {printable(path)} is missing, or holds no certificate in PEM format. "
        "Check SSL_CERT_FILE, AWS_CA_BUNDLE, REQUESTS_CA_BUNDLE and the `verify` option."
    )


@functools.cache
def _python_context(trust: Trust) -> ssl.SSLContext:
    context = _python_defaults()
    if not trust.checks:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for file in trust.files:
        try:
            context.load_verify_locations(file)
        except OSError:
            raise _unreadable(file) from None
    if trust.folder:
        context.load_verify_locations(capath=trust.folder)
    return context


@functools.cache
def _libssl_context(trust: Trust) -> int:
    """An SSL_CTX with the settings of `_python_defaults`. It lives as long as the process."""
    library, defaults = libssl.load(), _python_defaults()
    assert library
    context: int = _made(library.SSL_CTX_new(library.TLS_client_method()))
    ciphers = [c["name"] for c in defaults.get_ciphers() if c["protocol"] != "TLSv1.3"]
    ciphers.append(f"@SECLEVEL={defaults.security_level}")
    _made(library.SSL_CTX_set_cipher_list(context, ":".join(ciphers).encode()))
    oldest = max(defaults.minimum_version, ssl.TLSVersion.TLSv1_2)
    _made(library.SSL_CTX_ctrl(context, libssl.SSL_CTRL_SET_MIN_PROTO_VERSION, oldest, None))
    moving = libssl.SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER
    library.SSL_CTX_ctrl(context, libssl.SSL_CTRL_MODE, moving, None)
    library.SSL_CTX_set_verify(context, int(trust.checks), None)
    rules = library.SSL_CTX_get0_param(context)
    library.X509_VERIFY_PARAM_set_flags(rules, defaults.verify_flags)
    library.X509_VERIFY_PARAM_set_hostflags(rules, libssl.X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS)
    for file in trust.files:
        if not library.unlocked.SSL_CTX_load_verify_locations(context, os.fsencode(file), None):
            library.ERR_clear_error()
            raise _unreadable(file)
    if trust.folder:
        _made(library.SSL_CTX_load_verify_locations(context, None, os.fsencode(trust.folder)))
    return context


def _made(result: int | None) -> int:
    if not result:
        raise ssl.SSLError(errno.EINVAL, "OpenSSL could not set up a connection")
    return result


def _is_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


class _LibsslStream(Stream):
    """A chain of BIOs: buffer, TLS, buffer, socket.

    TLS yields one record a call. The buffer above it is there for its loop, which asks for record
    after record, straight into the caller's memory.
    """

    def __init__(
        self, library: SimpleNamespace, context: int, checks: bool, sock: socket.socket, host: str
    ) -> None:
        super().__init__(sock)
        self._library, self._checks = library, checks
        self._ending: str | None = None  # why the stream ended; empty if the peer just closed it
        decrypting, self._ssl = _made(library.BIO_new_ssl(context, 1)), ctypes.c_void_p()
        library.BIO_ctrl(decrypting, libssl.BIO_C_GET_SSL, 0, ctypes.byref(self._ssl))
        self._top = library.BIO_push(_made(library.BIO_new(library.BIO_f_buffer())), decrypting)
        self._free = weakref.finalize(self, library.BIO_free_all, self._top)
        self._free.atexit = False  # a daemon thread may still be reading
        # Freeing must not write to a descriptor that may by then be another file's.
        library.SSL_set_quiet_shutdown(self._ssl, 1)
        incoming = _made(library.BIO_new(library.BIO_f_buffer()))
        library.BIO_int_ctrl(incoming, libssl.BIO_C_SET_BUFF_SIZE, _SOCKET_BUFFER_BYTES, 0)
        reading, writing = (_made(library.BIO_new_socket(sock.fileno(), 0)) for _ in range(2))
        library.SSL_set_bio(self._ssl, library.BIO_push(incoming, reading), writing)
        self._expect(host)

    def _expect(self, host: str) -> None:
        library, name = self._library, host.rstrip(".").encode("idna")
        rules = library.SSL_get0_param(self._ssl)
        if _is_address(host):
            _made(library.X509_VERIFY_PARAM_set1_ip_asc(rules, name))
        else:
            _made(len(name))  # an empty name would turn the check off
            _made(library.X509_VERIFY_PARAM_set1_host(rules, name, len(name)))
            _made(library.SSL_ctrl(self._ssl, libssl.SSL_CTRL_SET_TLSEXT_HOSTNAME, 0, name))

    def handshake(self) -> None:
        library = self._library
        library.ERR_clear_error()
        try:
            self._settle(library.unlocked.SSL_do_handshake(self._ssl))
        except OSError:
            if self._checks and (verdict := library.SSL_get_verify_result(self._ssl)):
                error = ssl.SSLCertVerificationError()
                error.verify_message = library.X509_verify_cert_error_string(verdict).decode()
                raise error from None
            raise

    def send(self, data: memoryview) -> int:
        library = self._library
        write = library.unlocked.SSL_write if len(data) > _LOCKED_BYTES else library.SSL_write
        # ctypes gives no address of read-only memory.
        start = bytes(data) if data.readonly else ctypes.byref(ctypes.c_char.from_buffer(data))
        library.ERR_clear_error()
        return self._settle(write(self._ssl, start, len(data)))

    def _settle(self, result: int) -> int:
        if result > 0:
            self.blocked_on = 0
            return result
        self.blocked_on = _POLL_EVENTS.get(self._library.SSL_get_error(self._ssl, result), 0)
        if not self.blocked_on:
            raise ConnectionError(errno.ECONNRESET, self._reason() or "the connection closed")
        return 0

    def receive(self, buffer: memoryview) -> int:
        library, size = self._library, min(len(buffer), 1 << 30)
        count = self.blocked_on = 0
        if self._ending is None:
            read = library.unlocked.BIO_read if size > _LOCKED_BYTES else library.BIO_read
            library.ERR_clear_error()
            count = max(0, read(self._top, ctypes.byref(ctypes.c_char.from_buffer(buffer)), size))
            if count < size:
                flags = library.BIO_test_flags(self._top, -1)
                if not flags & libssl.BIO_FLAGS_SHOULD_RETRY:
                    self._ending = self._reason()
                else:
                    writes = flags & libssl.BIO_FLAGS_WRITE
                    self.blocked_on = select.POLLOUT if writes else select.POLLIN
        if self._ending and not count:
            raise ConnectionError(errno.EPROTO, self._ending)
        return count

    def _reason(self) -> str:
        """Empties this thread's queue of errors, which Python's ssl may share."""
        code = self._library.ERR_get_error()
        self._library.ERR_clear_error()
        reason = ((code and self._library.ERR_reason_error_string(code)) or b"").decode()
        return f"TLS: {reason}" if reason and "unexpected eof" not in reason else ""

    def close(self) -> None:
        self._free()
        self._ending = ""
        super().close()
