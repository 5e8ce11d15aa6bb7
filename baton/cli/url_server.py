"""The process of a `baton serve` that `--launch` started. Its keys come through a pipe, as they may hold secrets."""

import contextlib
import os
import signal

from baton.lifeline import Lifeline
from baton.logs import log_context


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it serves, it ends at once and in silence
    lifeline = Lifeline()
    from baton.cli.serve import serve_alone
    from baton.errors import SetupError

    setup = lifeline.receive()
    try:
        with (
            open(os.devnull, "w") as nowhere,
            contextlib.redirect_stdout(nowhere),  # the launcher shows the plan
            log_context(server=setup["name"]),
        ):
            serve_alone(setup["settings"], set())
    except SetupError as error:
        lifeline.send(error=str(error))


if __name__ == "__main__":
    main()
    os._exit(0)  # the lifeline's thread is still reading
