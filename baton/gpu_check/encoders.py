"""An encoder, and an encoder with a decoder."""

from collections.abc import Iterator

import torch

from baton.gpu_check.context import Context, closeness, guarded, same_bits, start_up
from baton.gpu_check.decoders import load_case
from baton.gpu_check.engines import Driven, load
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import ENCODERS
from baton.kernels.noise import some_tokens
from baton.protocol.request import PoolingParams, Request, Sampling


def check(context: Context, *names: str) -> Iterator[Finding]:
    for name in names:
        yield from guarded(name, _check(context, name))


def outputs(context: Context, driven: Driven, generated: int = 1) -> torch.Tensor:
    """Returns the embeddings of a few inputs, or the logits of the tokens that follow them."""
    requests = []
    for count in context.sized((3, 70, 300), (3, 14)):
        tokens = some_tokens(count, driven.runner.vocab_size, count)
        if driven.runner.runner.config.product == "text":
            params = Sampling(generated, ignore_eos=True, generation_logits=True)
            requests.append(Request(str(count), [*tokens, 0], params, source_tokens=count))
        else:
            requests.append(Request(str(count), tokens, Sampling(1), source_tokens=count, encoding=PoolingParams(0)))
    answers = driven.generate(requests)
    rows = [bytearray(token.logits or b"") for request in requests for token in answers[request.id]]
    return torch.stack([torch.frombuffer(row, dtype=torch.float32) for row in rows])


def _check(context: Context, name: str) -> Iterator[Finding]:
    settings, runner = load_case(context, ENCODERS[name])
    yield start_up(runner.forward, runner.warm_up)
    reference = load(settings, context.reference(), context.device.place)
    yield closeness(*(outputs(context, Driven(settings, each)) for each in (runner, reference)))
    alone, together = (outputs(context, Driven(settings, runner, max_batch_size=size), 2) for size in (1, 8))
    yield same_bits("batch", alone, together, "alone as in a batch")
