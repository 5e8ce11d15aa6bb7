"""A launcher's child that validates finished answers: a schema's regex may take any time, and holds the GIL."""

import sys

from baton.lifeline import Lifeline

_MOST_FRAMES = 8000  # validation takes several for each level of an answer


def main() -> None:
    launcher = Lifeline()
    from baton.grammars.validation import violation

    sys.setrecursionlimit(_MOST_FRAMES)
    launcher.receive()
    launcher.send()
    while True:
        launcher.send(problem=violation(**launcher.receive()))


if __name__ == "__main__":
    main()
