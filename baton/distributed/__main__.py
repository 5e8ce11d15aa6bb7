"""The process of a follower rank, which its leader or its node's agent starts."""

import gc
import signal
import sys
import threading

from baton.lifeline import Lifeline, exit_on_thread_error
from baton.logs import LogSettings, start_logs


def main() -> None:
    setup = Lifeline().receive()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a draining instance needs all its ranks
        signal.signal(number, signal.SIG_IGN)
    if log := setup.get("log"):
        start_logs(LogSettings(**log[0]), *log[1:])
    threading.excepthook = exit_on_thread_error
    sys.setswitchinterval(0.001)
    gc.disable()  # the imports make no garbage, and collections would take a tenth of the start
    import msgspec
    import torch

    from baton.distributed.follower import Follower, report_failure
    from baton.distributed.links import RankLinks
    from baton.distributed.messages import RankChannel
    from baton.runner.new_weights import with_first_weights_located
    from baton.runner.settings import EngineSettings

    gc.freeze()
    gc.enable()

    def serve() -> None:
        torch.set_num_threads(1)
        settings = msgspec.convert(setup["settings"], EngineSettings, str_keys=True)
        if setup["agent"]:
            settings = with_first_weights_located(settings)
        links = msgspec.convert(setup["links"], RankLinks, str_keys=True)
        follower = Follower(channel, settings, setup["threads"], setup["rank"], links)
        gc.freeze()
        follower.serve()

    channel = RankChannel(setup["channel"])
    report_failure(channel, serve)


if __name__ == "__main__":
    main()
