"""Attention data parallelism: each rank has its own requests' KV, and all of them share the rest of the model."""

from baton.models.config import read_model_config
from baton.models.parts import divide
from baton.protocol.request import Request, Sampling
from baton.runner.settings import ParallelSettings
from tests.engine.test_invariance import by_choice, each_alone
from tests.support.families import write_family
from tests.support.in_process import run_engine
from tests.support.tiny_model import some_tokens


def test_only_the_latent_is_kept_and_each_rank_has_the_whole_of_it_and_half_the_experts(tmp_path):
    config = read_model_config(write_family(tmp_path, "deepseek_v3"))
    layout = config.kv_layout(16, "bfloat16")
    assert layout.groups * layout.block_bytes == 3 * 16 * (40 + 12) * 2
    for part in divide(config, 2, 1, 2, attention_dp=True):
        assert part.of_layout(layout).block_bytes == layout.block_bytes
        assert 2 * config.expert_parameters(part) == config.expert_parameters(config.whole_shard)


def test_ranks_run_twice_the_requests_that_one_pool_holds_and_an_idle_one_holds_nothing_up(tmp_path):
    model, homes = write_family(tmp_path, "deepseek_v3"), []
    requests = [
        Request(str(at), some_tokens(40, at), Sampling(10 + 10 * at, ignore_eos=True, logprobs=1)) for at in range(2)
    ]

    def spy(executor):
        start = executor.runner.start
        executor.runner.start = lambda plan: (homes.append([chunk.kv_rank for chunk in plan.chunks]), start(plan))[1]

    pool = {"num_blocks": 4, "tokens_per_block": 16, "overcommits": False}
    found, _ = run_engine(model, [requests], 1, spy, parallel=ParallelSettings(2, 1, 2, attention_dp=True), **pool)
    assert by_choice(found) == each_alone(model, requests)
    assert list(filter(None, homes)) == [[0, 1]] * 10 + [[1]] * 10


def test_a_prompt_goes_to_the_rank_that_has_it_cached_though_a_stream_runs_there(tmp_path):
    def request(name, prompt, max_tokens):
        return Request(name, prompt, Sampling(max_tokens, ignore_eos=True))

    rounds = [
        [request("first", some_tokens(110), 1)],
        [request("stream", [7], 9), request("next", some_tokens(120), 1)],
    ]
    _, engine = run_engine(write_family(tmp_path, "qwen3_5"), rounds, parallel=ParallelSettings(2, attention_dp=True))
    assert engine.prompt_tokens_computed == 110 + 1 + 120 - 96
