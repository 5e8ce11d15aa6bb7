"""A rank as its leader's child."""

import gc
import signal
import sys
import threading

from baton.lifeline import Lifeline, die_of


def main() -> None:
    orders = Lifeline().receive()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a draining instance needs all its ranks
        signal.signal(number, signal.SIG_IGN)
    threading.excepthook = die_of
    sys.setswitchinterval(0.001)
    import msgspec
    import torch

    from baton.distributed.follower import Follower, report_failure
    from baton.distributed.messages import RankChannel
    from baton.runner.settings import EngineSettings

    def serve() -> None:
        torch.set_num_threads(1)
        follower = Follower(
            line, msgspec.convert(orders["settings"], EngineSettings), orders["threads"], orders["rank"]
        )
        gc.freeze()
        follower.serve()

    line = RankChannel(orders["line"])
    report_failure(line, serve)


if __name__ == "__main__":
    main()
