"""The keys for images, from YAML to a plan."""

import pytest

from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig, validate
from baton.config.summary import describe_plan
from baton.config.url_plan import plan_urls
from baton.config.yaml_file import parse_yaml
from baton.errors import SetupError
from baton.host import Host
from baton.router.settings import Role
from tests.support.vision_models import write_vision_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("model"), "idefics3")


def read(folder, text):
    return validate(ClusterConfig, parse_yaml(f"model: {folder}\n{text}", "file"), "file", set())


def plan_of(folder, text):
    return make_plan(read(folder, text), folder, Host(8, 16 << 30), set())


def test_an_encoder_worker_inherits_no_ranks_no_drafter_and_no_large_pool(model):
    text = "tensor_parallel_size: 2\nspeculative_config: {decoding_type: NGram}\nencoder_servers: {num_instances: 2}"
    plan = plan_of(model, text + "\nencoder_cache_size: 1GiB\nallowed_media_domains: '*.Example.com'")
    context, _, *encoders = plan.launched
    assert [each.roles for each in encoders] == [{Role.ENCODER}] * 2 and context.settings.engine.parallel.ranks == 2
    engine = encoders[0].settings.engine
    assert (engine.parallel.ranks, engine.speculation, engine.encoder_cache_bytes) == (1, None, 1 << 30)
    assert (
        engine.num_blocks * engine.tokens_per_block == 4096
        and engine.max_seq_len == context.settings.engine.max_seq_len
    )
    assert "in data: URLs, and from *.example.com" in describe_plan(plan)


def test_a_step_is_made_large_enough_for_an_image_whose_tokens_see_each_other(tmp_path):
    folder, text = write_vision_model(tmp_path, "gemma3"), "generation_servers: {max_num_tokens: 8, max_batch_size: 8}"
    plan, without = plan_of(folder, text), plan_of(folder, text + "\nlimit_mm_per_prompt: {image: 0}")
    assert [each.launched[1].settings.engine.max_num_tokens for each in (plan, without)] == [36, 8]
    assert "generation-0: max_num_tokens is raised to 36" in describe_plan(plan) and not without.notes


def test_a_tower_that_cannot_be_read_leaves_the_text_to_be_served(tmp_path):
    (write_vision_model(tmp_path, "gemma3") / "preprocessor_config.json").write_text('{"size": {"height": 64}}')
    plan = plan_of(tmp_path, "")
    assert "size must be the vision tower's image_size" in describe_plan(plan)
    assert not plan.model.vision and str(tmp_path) not in plan.model.why_no_vision


def test_launch_starts_an_encoder_at_its_url_with_the_keys_for_images(model):
    urls = "".join(f"{role}_servers: {{urls: ['localhost:{port}']}}\n" for port, role in enumerate(Role, 1))
    servers = plan_urls(read(model, urls + "encoder_cache_size: 9"), set(), with_weights=False).servers.values()
    assert [(keys["server_role"], keys["encoder_cache_size"]) for keys in servers] == [(role, 9) for role in Role]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("allowed_media_domains: ['https://example.com/']", "should be a host's name or address"),
        ("allowed_media_domains: ['*']", "should be a host's name or address"),
        ("limit_mm_per_prompt: {image: 1025}", "1024"),
        ("limit_mm_per_prompt: {image: 0}\nencoder_servers: {}", "limit_mm_per_prompt allows none"),
        ("encoder_servers: {kv_cache_config: {host_cache_size: 1GiB}}", "take no host_cache_size"),
        ("encoder_cache_size: 1000GiB", "more than the 16.0 GiB of free memory"),
        ("encoder_servers: {tp_size: 2}", "take no parallel sizes"),
        ("encoder_servers: {urls: ['a:1']}\ncontext_servers: {urls: ['a:1']}", "cannot be in another group"),
    ],
)
def test_a_refusal_names_its_cause(model, text, message):
    with pytest.raises(SetupError, match=message):
        plan_of(model, text)


def test_a_model_of_text_refuses_encoders_and_lists_the_other_keys(tiny):
    with pytest.raises(SetupError, match="this model takes none"):
        plan_of(tiny, "encoder_servers: {}")
    assert plan_of(tiny, "encoder_cache_size: 9").notes == [
        "these keys have no effect: encoder_cache_size (without images)"
    ]
