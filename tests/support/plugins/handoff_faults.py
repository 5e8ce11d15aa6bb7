"""Bugs for `baton eval` to find. A worker that loads one of these as a logits processor is broken from then on."""

from baton.grammars.interface import Grammar
from baton.transfer.zmq_backend import ZmqTransceiver


def _corrupt_a_kv_block():
    """The first block of each read over ZMQ arrives as zeros."""
    end = ZmqTransceiver._end

    def zero(block):
        block.cast("B")[:] = bytes(block.nbytes)
        return True

    def corrupting(transceiver, read, error):
        if error is None:
            _, target, _ = next(iter(read.runs(1)))
            transceiver._pool.write([target], zero)
        end(transceiver, read, error)

    ZmqTransceiver._end = corrupting


def _skip_the_grammar_replay():
    Grammar.matcher = lambda self, generated: self.start.fork()


def __getattr__(name):
    faults = {"corrupt_kv": _corrupt_a_kv_block, "no_replay": _skip_the_grammar_replay}
    if name not in faults:
        raise AttributeError(name)
    faults[name]()
    return lambda request_id, logits, tokens: None
