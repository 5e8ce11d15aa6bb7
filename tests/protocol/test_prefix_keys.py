"""Whatever changes KV is in the prefix keys."""

from dataclasses import fields, replace

import pytest

from baton.protocol.prefix_keys import KV_NEUTRAL_FIELDS, ROOT_KEY_FIELDS, short_keys
from baton.protocol.request import PromptTable, Request, Sampling

PLAIN = Request("r", [1, 2, 3], Sampling(1))
CHANGES = {"cache_salt": "salt", "prompt_table": PromptTable(1, b"abcd"), "source_tokens": 2}


def first_key(request):
    return short_keys(request, request.prompt, 2)[0].hex()


def test_each_field_of_a_request_is_in_the_keys_or_declared_not_to_change_kv():
    assert sorted(field.name for field in fields(Request)) == sorted(
        ["prompt", "images", *ROOT_KEY_FIELDS, *KV_NEUTRAL_FIELDS]
    )


@pytest.mark.parametrize("name", ROOT_KEY_FIELDS)
def test_a_field_in_the_root_key_changes_the_keys(name):
    value = (CHANGES | {"is_long_context": True, "weights": "other", "adapter": "other"})[name]
    assert first_key(replace(PLAIN, **{name: value})) != first_key(PLAIN)


def test_keys_keep_their_bytes():
    """Routers and workers that share a protocol version have to agree on them."""
    assert first_key(PLAIN) == "9b970e39af352cf0"
    assert first_key(replace(PLAIN, **CHANGES)) == "0b0bfa62f4171167"


@pytest.mark.parametrize("changed", [b"Xaaabbbbcccc", b"aaaabXbbcccc", b"aaaabbbbcccX"])
def test_every_row_of_a_prompt_table_is_in_the_keys(changed):
    keys = {first_key(replace(PLAIN, prompt_table=PromptTable(3, data))) for data in (changed, b"aaaabbbbcccc")}
    assert len(keys) == 2
