"""Encrypted connections between the kernel's own processes, where pyzmq has CurveZMQ.

Without it they stay on loopback, which other users can't read, and the key is only a password.
"""

import secrets
from typing import Any

import zmq

AVAILABLE = bool(zmq.has("curve"))


def keypair() -> tuple[str, bytes]:
    """A client has to know the public key, so that is the shared secret."""
    if not AVAILABLE:
        return secrets.token_hex(20), b""
    public, secret = zmq.curve_keypair()
    return public.decode(), secret


def serve(socket: Any, secret_key: bytes) -> None:
    """Before the socket is bound. Without a key it does nothing."""
    if secret_key:
        socket.curve_secretkey, socket.curve_server = secret_key, True


def client(context: Any, server_key: str, **options: int | bytes) -> Any:
    """A socket for the server with that public key, not yet connected."""
    socket = context.socket(zmq.DEALER)
    if AVAILABLE:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = server_key.encode()
    for name, value in {"linger": 0, **options}.items():
        setattr(socket, name, value)
    return socket
