"""Ports for servers whose address has to be known before they start."""

import random
import socket

_BELOW_EPHEMERAL = range(15000, 32000)  # the kernel gives none of these to a socket that asks for any port


def free_ports(count):
    found = []
    for port in random.SystemRandom().sample(_BELOW_EPHEMERAL, 1000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        found.append(port)
        if len(found) >= count:
            return found[:count]
    raise AssertionError("too few ports are free")
