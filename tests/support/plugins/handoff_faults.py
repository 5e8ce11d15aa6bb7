"""Bugs for `baton eval` to find. A worker that loads one of these as a logits processor is broken from then on."""

from baton.gen_worker.phase import GenerationPhase
from baton.grammars.llguidance_backend import LLGuidanceMatcher
from baton.grammars.xgrammar_backend import XGrammar


def _corrupt_a_kv_block():
    """The first block of each read over ZMQ arrives as zeros."""
    on_read_end = GenerationPhase.on_read_end

    def zero(block):
        block.cast("B")[:] = bytes(block.nbytes)
        return True

    def corrupting(phase, read, *others):
        _, target, _ = next(iter(read.runs(1)))
        phase._transceiver._pool.write([target], zero)
        on_read_end(phase, read, *others)

    GenerationPhase.on_read_end = corrupting


def _skip_the_grammar_replay():
    for grammar in (LLGuidanceMatcher, XGrammar):
        grammar.matcher = lambda self, generated, matcher=grammar.matcher: matcher(self, [])


def __getattr__(name):
    faults = {"corrupt_kv": _corrupt_a_kv_block, "no_replay": _skip_the_grammar_replay}
    if name not in faults:
        raise AttributeError(name)
    faults[name]()
    return lambda request_id, logits, tokens: None
