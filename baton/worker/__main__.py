"""The process of a worker. Its settings and the secret come through a pipe, never the command line."""

import gc
import os
import signal
import threading

from baton.errors import SetupError, first_line
from baton.host import numa_cpus
from baton.lifeline import Lifeline, exit_on_thread_error
from baton.logs import start_logs


def main() -> None:
    launcher = Lifeline()
    setup = launcher.receive()
    threading.excepthook = exit_on_thread_error
    if (node := setup["settings"]["numa_node"]) is not None:  # first, since threads inherit it
        os.sched_setaffinity(0, numa_cpus()[node])
    gc.disable()  # the imports make no garbage, and collections would take a tenth of the start
    try:
        import msgspec

        from baton.worker.server import WorkerServer, exit_now
        from baton.worker.settings import WorkerSettings

        gc.freeze()
        gc.enable()
        settings = msgspec.convert(setup["settings"], WorkerSettings, str_keys=True)
        start_logs(settings.logs, settings.name, settings.model_name)
        settings.network.enter()
        server = WorkerServer(settings, setup["secret"])
    except (SetupError, OSError, MemoryError) as error:
        problem = str(error) if isinstance(error, SetupError) else f"a worker could not start: {first_line(error)}"
        launcher.send(error=problem)
        os._exit(1)
    gc.freeze()  # or each full collection walks the imported libraries, and stalls a step
    signal.signal(signal.SIGTERM, lambda *_: server.drain())
    details = {"instruction_set": server.instruction_set, "transport_note": server.transport_note}
    launcher.send(port=server.port, is_encrypted=server.is_encrypted, **details)
    exit_now(0 if server.serve() else 1)


if __name__ == "__main__":
    main()
