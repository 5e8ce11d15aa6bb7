"""One engine gives the same bits whatever its batches, chunks, pool and threads."""

import pytest

from baton.models.config import read_model_config
from baton.protocol.request import Request, Sampling
from tests.support.in_process import generate
from tests.support.requests import PERSON, schema_spec
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model


def family_requests():
    stem = some_tokens(150)
    kinds = [{}, {"n": 3}, {"beam_width": 3, "n": 2}, {"prompt_logprobs": 1, "return_routed_experts": True}]
    return [
        Request(
            str(index), stem[:shared] + some_tokens(5, 1 + index), Sampling(40, 1.0, logprobs=2, **kinds[index % 4])
        )
        for index, shared in enumerate([150, 150, 70, 131, 3, 149, 64, 100])
    ]


def by_choice(outcomes):
    return {name: sorted(tokens, key=lambda token: token.choice) for name, tokens in outcomes.items()}


def each_alone(model, requests, **changes):
    return by_choice({each.id: generate(model, [each], reuses_blocks=False, **changes)[each.id] for each in requests})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_reuse_in_a_small_pool(tmp_path, family):
    model, requests = write_tiny_model(tmp_path, **FAMILIES[family]), family_requests()
    expected, groups = each_alone(model, requests), read_model_config(model).kv_layout(16, "bfloat16").groups
    for chunk, logical_blocks in [(1, 22), (16, 22), (50, 30), (1024, 999)]:
        settings = {"max_num_tokens": chunk, "num_blocks": logical_blocks * groups, "tokens_per_block": 16}
        assert by_choice(generate(model, requests, 2, overcommits=True, **settings)) == expected


def test_every_chunk_size_and_thread_count(tiny):
    requests = [
        Request(str(seed), some_tokens(length, seed), Sampling(8, temperature, seed=seed, logprobs=2), grammar)
        for seed, (length, temperature, grammar) in enumerate(
            [(140, 0.0, None), (33, 1.0, None), (64, 1.0, schema_spec(PERSON)), (1, 0.0, None)]
        )
    ]
    expected = {request.id: generate(tiny, [request])[request.id] for request in requests}
    for chunk in [*range(1, 36), 63, 64, 65, 127, 128, 129]:
        tokens_per_block = (16, 32, 64, 128)[chunk % 4]
        assert (
            generate(tiny, requests, 1 + chunk % 5, max_num_tokens=chunk, tokens_per_block=tokens_per_block) == expected
        )
