"""Encrypted connections between the kernel's own processes."""

from typing import Any

import zmq


def client(context: Any, server_key: str, **options: int | bytes) -> Any:
    """A socket for the server with that public key, not yet connected."""
    socket = context.socket(zmq.DEALER)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = server_key.encode()
    for name, value in {"linger": 0, **options}.items():
        setattr(socket, name, value)
    return socket
