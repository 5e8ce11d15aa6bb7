"""Opens the router's HTTP port."""

import errno
import socket

from baton.errors import SetupError, first_line
from baton.protocol.sockets import resolve

_ACCEPTS_PER_TURN = 32


def show_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_port(hostname: str, port: int) -> socket.socket:
    """Returns a listening socket. Call it before anything slow, so that a taken port is reported at once."""
    try:
        address = resolve(hostname)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {hostname} is already in use; choose another with --port") from None
        raise SetupError(f"cannot listen on {show_address(hostname, port)!r}: {first_line(error)}") from None


def reserve_port(listener: socket.socket) -> socket.socket:
    """Closes a listener so that another process can open its port with SO_REUSEPORT.

    Until the returned socket is closed, the system gives that port to no one who asks for any free one.
    """
    holder, address = socket.socket(listener.family), listener.getsockname()
    for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    listener.close()
    holder.bind(address)
    return holder


def copies_for_bursts(listener: socket.socket) -> list[socket.socket]:
    """Returns the listener and copies of it, so that a burst of connections is accepted quickly.

    uvloop accepts one connection per descriptor in a turn of the loop, and a busy router has some 30 turns a second.
    """
    return [listener, *(listener.dup() for _ in range(_ACCEPTS_PER_TURN - 1))]
