"""A launcher's child that compiles each new grammar first, so that a bad one costs this process and no worker."""

from pathlib import Path

from baton.lifeline import Lifeline


def main() -> None:
    launcher = Lifeline()
    from baton.grammars.compiler import GrammarCompiler
    from baton.grammars.interface import GrammarError
    from baton.protocol.request import GrammarSpec
    from baton.text.tokenizer import Tokenizer

    # It keeps no grammar, so that the memory limit is each one's own.
    compiler = GrammarCompiler(Tokenizer(*map(Path, launcher.receive()["folders"])), kept_grammars=0, owns_process=True)
    compiler.backend("llguidance")
    launcher.send()
    while True:
        try:
            fields = launcher.receive()
            fields |= {"relaxed_tools": (), "special_tokens": tuple(fields["special_tokens"])}
            settled = compiler.settle(GrammarSpec(**fields))
            launcher.send(backend=settled.backend, lenient=settled.lenient, relaxed_tools=settled.relaxed_tools)
        except GrammarError as error:
            launcher.send(problem=str(error)[:1000], tool=error.tool)


if __name__ == "__main__":
    main()
