"""A launcher's child that compiles each new grammar first, so that a bad one costs this process and no worker."""

from pathlib import Path

from baton.lifeline import Lifeline


def main() -> None:
    launcher = Lifeline()
    from baton.engine.grammar import GrammarError
    from baton.engine.xgrammar_backend import XGrammarBackend
    from baton.protocol.request import GrammarSpec
    from baton.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(*map(Path, launcher.receive()["folders"]))
    backend = XGrammarBackend(tokenizer.token_bytes, tokenizer.stop_tokens, threads=1)
    launcher.send()
    while True:
        spec = GrammarSpec(**launcher.receive())
        try:
            backend.compile(spec)
            launcher.send(problem=None)
        except GrammarError as error:
            launcher.send(problem=str(error))


if __name__ == "__main__":
    main()
