import signal


def main() -> None:
    # Until a command handles it, Ctrl-C ends the process at once: in an import, or in a download's threads.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from baton.cli.main import run

    run()


if __name__ == "__main__":
    main()
