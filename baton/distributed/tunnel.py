"""The process that stands in for a rank on another node. It carries the rank's channel to that node's `NodeAgent`.

So the leader treats every rank alike: killing this process ends the rank, and it ends when the rank does.
"""

import signal
import socket
from typing import Any

import msgspec
import zmq

from baton.lifeline import Lifeline
from baton.protocol import sockets

PIECE_BYTES = 1 << 20  # heartbeats pass between pieces
# A tunnel sends START with the rank's setup, and an agent sends END with how it ended. Both send DATA, at times none.
START, DATA, END = b"S", b"D", b"E"


def keep_alive(silence_seconds: float) -> dict[int, int]:
    """Returns the options with which ZMQ drops a connection to a host that has fallen silent."""
    return {zmq.HEARTBEAT_IVL: int(125 * silence_seconds), zmq.HEARTBEAT_TIMEOUT: int(1000 * silence_seconds)}


def carry(setup: dict[str, Any], channel: socket.socket) -> str:
    """Passes bytes both ways until the rank is gone. Returns the rest of a sentence about it."""
    nodes = setup["settings"]["nodes"]
    (host, port), silence = setup["agent"], nodes["silence_seconds"]
    link = sockets.connect(host, port, bytes.fromhex(nodes["key"]), True, options=keep_alive(silence))
    closed = sockets.disconnections_of(link)
    link.send_multipart([START, msgspec.json.encode(setup)])
    if not link.poll(int(1000 * silence)):
        return f"cannot be started, since {host} does not answer on port {port}; check worker_ports and the firewall"
    poller = zmq.Poller()
    for each in link, closed, channel:
        poller.register(each, zmq.POLLIN)
    while True:
        ready = dict(poller.poll())
        if link in ready:
            kind, data = link.recv_multipart()
            if kind == END:
                return f"on {host} {data.decode()}"
            channel.sendall(data)
        elif closed in ready:
            return f"is out of reach: the link to {host} broke"
        if channel.fileno() in ready:
            if not (data := channel.recv(PIECE_BYTES)):
                return "has lost its leader"
            link.send_multipart([DATA, data])


def main() -> None:
    leader = Lifeline()
    setup = leader.receive()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # a draining instance needs all its ranks
        signal.signal(number, signal.SIG_IGN)
    with socket.socket(fileno=setup["channel"]) as channel:
        leader.send(end=carry(setup, channel))


if __name__ == "__main__":
    main()
