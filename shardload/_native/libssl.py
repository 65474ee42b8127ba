"""The few functions of OpenSSL that a TLS client needs, through ctypes."""

import ctypes
import functools
import ssl  # noqa: F401 - if it links libssl, that copy is the one found below
from ctypes import c_char_p, c_int, c_long, c_uint, c_ulong
from ctypes import c_void_p as pointer
from types import SimpleNamespace
from typing import Any

# Some Pythons hide a static OpenSSL inside themselves. They get the system's.
_NAMES = ("libssl.so.3", "libssl.so.1.1")

# What OpenSSL's headers define as macros.
SSL_CTRL_SET_TLSEXT_HOSTNAME, SSL_CTRL_SET_MIN_PROTO_VERSION = 55, 123
SSL_CTRL_MODE, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER = 33, 2
BIO_C_GET_SSL, BIO_C_SET_BUFF_SIZE = 110, 117
BIO_FLAGS_WRITE, BIO_FLAGS_SHOULD_RETRY = 2, 8
X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS = 4

# The result, then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "BIO_ctrl": (c_long, pointer, c_int, c_long, pointer),
    "BIO_f_buffer": (pointer,),
    "BIO_free_all": (None, pointer),
    "BIO_int_ctrl": (c_long, pointer, c_int, c_long, c_int),
    "BIO_new": (pointer, pointer),
    "BIO_new_socket": (pointer, c_int, c_int),
    "BIO_new_ssl": (pointer, pointer, c_int),
    "BIO_push": (pointer, pointer, pointer),
    "BIO_read": (c_int, pointer, pointer, c_int),
    "BIO_test_flags": (c_int, pointer, c_int),
    "ERR_clear_error": (None,),
    "ERR_get_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
    "SSL_CTX_ctrl": (c_long, pointer, c_int, c_long, pointer),
    "SSL_CTX_get0_param": (pointer, pointer),
    "SSL_CTX_load_verify_locations": (c_int, pointer, c_char_p, c_char_p),
    "SSL_CTX_new": (pointer, pointer),
    "SSL_CTX_set_cipher_list": (c_int, pointer, c_char_p),
    "SSL_CTX_set_verify": (None, pointer, c_int, pointer),
    "SSL_ctrl": (c_long, pointer, c_int, c_long, c_char_p),
    "SSL_do_handshake": (c_int, pointer),
    "SSL_get0_param": (pointer, pointer),
    "SSL_get_error": (c_int, pointer, c_int),
    "SSL_get_verify_result": (c_long, pointer),
    "SSL_set_bio": (None, pointer, pointer, pointer),
    "SSL_set_quiet_shutdown": (None, pointer, c_int),
    "SSL_write": (c_int, pointer, pointer, c_int),
    "TLS_client_method": (pointer,),
    "X509_VERIFY_PARAM_set1_host": (c_int, pointer, c_char_p, ctypes.c_size_t),
    "X509_VERIFY_PARAM_set1_ip_asc": (c_int, pointer, c_char_p),
    "X509_VERIFY_PARAM_set_flags": (c_int, pointer, c_ulong),
    "X509_VERIFY_PARAM_set_hostflags": (None, pointer, c_uint),
    "X509_verify_cert_error_string": (c_char_p, c_long),
}
_SLOW = ("BIO_read", "SSL_CTX_load_verify_locations", "SSL_do_handshake", "SSL_write")


@functools.cache
def load() -> SimpleNamespace | None:
    """The functions, or None where the machine has no libssl.

    They keep the interpreter lock, which takes 5 ms to get back from a busy thread. The slow
    ones are also under `unlocked`, where they let it go.
    """
    for name in _NAMES:
        try:
            locked, unlocked = ctypes.PyDLL(name), ctypes.CDLL(name)
            return SimpleNamespace(
                **_typed(locked, *_FUNCTIONS), unlocked=SimpleNamespace(**_typed(unlocked, *_SLOW))
            )
        except (OSError, AttributeError):
            continue
    return None


def _typed(library: ctypes.CDLL, *names: str) -> dict[str, object]:
    functions = {name: library[name] for name in names}
    for name, function in functions.items():
        function.restype, *function.argtypes = _FUNCTIONS[name]
    return dict(functions)
