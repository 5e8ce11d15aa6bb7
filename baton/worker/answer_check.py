"""A launcher's child that validates finished answers: a schema's regex may take any time, and holds the GIL."""

from baton.lifeline import Lifeline


def main() -> None:
    launcher = Lifeline()
    from baton.grammars.validation import violation

    launcher.receive()
    launcher.send()
    while True:
        launcher.send(problem=violation(**launcher.receive()))


if __name__ == "__main__":
    main()
