"""The OpenAI routes, through a 1x1 split."""

import http.client
import json
from urllib.parse import urlsplit

import jsonschema
import openai
import pytest

from baton.api.bodies import MAX_BODY_BYTES
from baton.text.tokenizer import Tokenizer
from tests.support.requests import EXACT, PERSON, bits, guided_by
from tests.support.servers import frozen, wait_until
from tests.support.tiny_model import CONFIG, some_tokens

HELLO = [{"role": "user", "content": "Hello"}]
WINDOW = CONFIG["max_position_embeddings"]


def test_models(split, tiny):
    assert split.model == split.client.models.retrieve(split.model).id == str(tiny)
    with pytest.raises(openai.NotFoundError, match=split.model):
        split.client.completions.create(model="another", prompt="x")


def test_text_and_token_ids_are_the_same_prompt(split, tiny):
    tokens = Tokenizer(tiny).encode("in the end", True)
    answers = [
        bits(split.complete(prompt=prompt, seed=1, ignore_eos=True))
        for prompt in ("in the end", tokens, [tokens], ["in the end"])
    ]
    assert answers == answers[:1] * 4
    assert answers[0]["usage"] == {
        "prompt_tokens": len(tokens),
        "completion_tokens": 16,
        "total_tokens": len(tokens) + 16,
    }


def test_chat_uses_the_models_template(split):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    raw = split.complete(prompt="<|start|>user\nHello<|end|>\n<|start|>assistant\n", seed=4, max_tokens=9)
    for messages in (HELLO, parts):
        chat = split.client.chat.completions.create(
            model=split.model, messages=messages, seed=4, max_completion_tokens=9
        )
        assert chat.choices[0].message.content == raw["choices"][0]["text"]


def test_an_answers_message_can_be_sent_back(split):
    first = split.client.chat.completions.create(model=split.model, messages=HELLO, max_tokens=3, seed=0)
    for message in (first.choices[0].message, first.choices[0].message.model_dump()):
        second = split.client.chat.completions.create(
            model=split.model, messages=[*HELLO, message, *HELLO], max_tokens=1
        )
        assert second.usage.prompt_tokens > first.usage.prompt_tokens


def test_a_streamed_completion_adds_up_to_the_whole(split):
    ask = {"model": split.model, "prompt": "x", "seed": 5, "max_tokens": 200, "logprobs": 2}
    ask["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    whole = split.client.completions.create(**ask)
    *chunks, closing = split.client.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    choices, (expected,) = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(choice.text for choice in choices) == expected.text
    assert [token for choice in choices for token in choice.token_ids] == expected.token_ids
    for field, values in expected.logprobs.model_dump().items():
        assert [value for choice in choices for value in getattr(choice.logprobs, field)] == values
    assert [choice.finish_reason for choice in choices] == [None] * 199 + ["length"]
    assert (closing.choices, closing.usage, closing.seed) == ([], whole.usage, 5)


def test_a_streamed_chat_adds_up_to_the_whole(split):
    ask = {
        "model": split.model,
        "messages": HELLO,
        "temperature": 0,
        "max_tokens": 30,
        "logprobs": True,
        "top_logprobs": 3,
    }
    (whole,) = split.client.chat.completions.create(**ask).choices
    with split.client.chat.completions.stream(**ask) as stream:
        choices = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
    assert [choice.delta.role for choice in choices[:2]] == ["assistant", None]
    assert "".join(choice.delta.content for choice in choices) == whole.message.content
    assert [entry for choice in choices for entry in choice.logprobs.content] == whole.logprobs.content
    for entry in whole.logprobs.content:
        assert (
            entry.logprob
            == entry.top_logprobs[0].logprob
            >= entry.top_logprobs[1].logprob
            >= entry.top_logprobs[2].logprob
        )


def test_the_seed_comes_back_and_reproduces_the_answer(split):
    first, second = (split.complete(prompt="x", ignore_eos=True) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert bits(split.complete(prompt="x", ignore_eos=True, seed=first["seed"])) == bits(first)
    assert split.complete(prompt="x", seed=0)["seed"] == 0


def test_each_seed_choice_and_position_draws_afresh(split):
    options = {"prompt": "x", "n": 2, "max_tokens": 40, "temperature": 2, "ignore_eos": True, **EXACT}
    answers = [choice["token_ids"] for seed in (0, 1) for choice in split.complete(seed=seed, **options)["choices"]]
    assert len({tuple(tokens) for tokens in answers}) == 4
    # Noise that stayed the same from step to step would keep picking its few favourites.
    assert all(len(set(tokens)) > 28 for tokens in answers), [len(set(tokens)) for tokens in answers]


def test_top_k_and_top_p_reach_the_sampler(split):
    def text(**options):
        return split.complete(prompt="x", seed=1, **options)["choices"][0]["text"]

    assert text(temperature=0) == text(top_k=1) == text(top_p=1e-9) != text() == text(top_k=-1)


def test_a_stop_string_across_tokens_never_reaches_the_stream(split):
    body = {"response_format": guided_by({"const": "one two three"}), "stop": ["three", "e tw"]}
    stream = split.client.completions.create(model=split.model, prompt="x", stream=True, extra_body=body)
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == '"on'
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "e tw")


def test_several_choices_stream_and_stop_each_by_itself(split):
    ask = {"model": split.model, "messages": HELLO, "n": 4, "seed": 1, "max_tokens": 40, "stop": list("abcde")}
    whole = split.client.chat.completions.create(**ask)
    *chunks, closing = split.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert len({choice.message.content for choice in whole.choices}) == 4
    assert closing.usage.completion_tokens == whole.usage.completion_tokens == len(chunks)
    assert split.client.chat.completions.create(**{**ask, "n": 1}).choices == whole.choices[:1]
    split.wait_until_idle()


def test_cached_tokens_count_reuse_and_never_the_handoff(split):
    def cached(prompt, **options):
        answer = split.client.completions.create(model=split.model, prompt=prompt, extra_body=options)
        return answer.usage.prompt_tokens_details.cached_tokens

    prompt = some_tokens(100, seed=77)
    assert [cached(prompt, cache_salt=salt) for salt in "aaba"] == [0, 99, 0, 99]
    assert cached([*prompt[:45], 256], cache_salt="a") == 45
    assert cached(prompt, cache_salt="a", prompt_logprobs=0) == 0


def test_prompt_logprobs_are_those_that_generation_gave(split):
    (made,) = split.complete(prompt=[7], max_tokens=200, ignore_eos=True, logprobs=0, return_token_ids=True)["choices"]
    (scored,) = split.complete(prompt=[7, *made["token_ids"]], prompt_logprobs=1)["choices"]
    first, *entries = scored["prompt_logprobs"]
    own = [entry[str(token)]["logprob"] for entry, token in zip(entries, made["token_ids"], strict=True)]
    assert first is None and own == made["logprobs"]["token_logprobs"]


def test_a_stop_token_ends_the_answer_unwritten(split):
    ask = {"prompt": "x", "seed": 3, "return_token_ids": True}
    tokens = split.complete(**ask)["choices"][0]["token_ids"]
    (choice,) = split.complete(**ask, stop_token_ids=[tokens[4]])["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens[:5], "stop")
    assert choice["text"] == split.complete(**ask, max_tokens=4)["choices"][0]["text"]


def test_no_tokens_and_the_whole_window(split):
    (choice,) = split.complete(prompt="x", max_tokens=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "length")
    assert split.complete(prompt=some_tokens(WINDOW - 3), ignore_eos=True)["usage"]["total_tokens"] == WINDOW


def test_neutral_values_and_nulls_are_accepted(split):
    extras = {"n": 1, "presence_penalty": 0.0, "user": "u", "stop": None, "top_p": None, "tools": [], "anything": None}
    assert bits(split.complete(prompt="x", seed=1, **extras)) == bits(split.complete(prompt="x", seed=1))


@pytest.mark.parametrize("response_format", [guided_by(PERSON), {"type": "json", "schema": PERSON}])
def test_both_ways_to_give_a_schema(split, response_format):
    for seed in range(5):
        (choice,) = split.complete(messages=HELLO, response_format=response_format, seed=seed)["choices"]
        jsonschema.validate(json.loads(choice["message"]["content"]), PERSON)


def test_json_object_gives_an_object_with_any_keys(split):
    ask = {"messages": HELLO, "response_format": {"type": "json_object"}, "max_tokens": 400, "temperature": 9}
    choices = [split.complete(**ask, seed=seed)["choices"][0] for seed in range(40)]
    objects = [json.loads(choice["message"]["content"]) for choice in choices if choice["finish_reason"] == "stop"]
    assert {type(found) for found in objects} == {dict} and any(objects)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nested"),
        (b'{"prompt": "x", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        ({"metadata": json.loads("[" * 300 + "]" * 300)}, "nested"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [-1]}, "token ids"),
        ({"prompt": [CONFIG["vocab_size"]]}, "token ids"),
        ({"prompt": [1.5]}, "token ids"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": ["a"] * 1025, "n": 2}, "limit of 2048"),
        ({"prompt": [1] * WINDOW}, str(WINDOW)),
        ({"prompt": "x" * 3_000_000}, str(WINDOW)),
        ({"max_tokens": WINDOW}, f"max_tokens of {WINDOW - 1}"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2**70}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": [""]}, "stop"),
        ({"n": 129}, "n: "),
        ({"n": 3, "best_of": 2}, "at least n"),
        ({"best_of": 2}, "needs use_beam_search"),
        ({"length_penalty": 2}, "needs use_beam_search"),
        ({"use_beam_search": True, "temperature": 0.5}, "takes no temperature"),
        ({"n": 128, "max_tokens": WINDOW - 1}, "KV blocks, and this worker's pool has"),
        ({"logits_processors": ["os:system"]}, "no logits processor is named 'os:system'"),
        ({"prompt_adapter": "../x"}, "no prompt adapter is named"),
        ({"prompt_embedding_table": "*"}, "base64"),
        ({"prompt_embedding_table": "gASVAAAAAAAAAAA="}, "not a safetensors file"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {str(CONFIG["vocab_size"]): 1}}, "logit_bias"),
        ({"stop_token_ids": [CONFIG["vocab_size"]]}, "stop_token_ids"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"suffix": "end"}, "'suffix' is not supported"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "not both"),
        ({"guided_regex": "(?=a)b"}, "look"),
        ({"guided_grammar": "root ::= nothing"}, "cannot be enforced"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {"guided_json": {"multipleOf": 2}, "guided_decoding_backend": "xgrammar"},
            "xgrammar does not enforce 'multipleOf'",
        ),
        ({"response_format": {"type": "structural_tag", "format": {"type": "star"}}}, "'star' is not supported"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "regex"}}, "needs 'regex'"),
        ({"response_format": {"type": "json_schema"}}, "needs 'json_schema'"),
        ({"response_format": guided_by({"type": "nonsense"})}, "nonsense"),
        ({"response_format": guided_by({"$ref": "#/nowhere"}), "stream": True}, "nowhere"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_400_that_names_the_cause(split, body, named):
    status, text = split.http("/v1/completions", body if isinstance(body, bytes) else {"prompt": "x", **body})
    error = json.loads(text)["error"]
    assert (status, error["type"], set(error)) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert named in error["message"]
    assert "Traceback" not in split.output


def test_other_errors_have_the_same_shape(split):
    calls = [
        ("/v1/nothing", None, 404),
        ("/v1/completions", None, 405),
        ("/v1/completions", {"metadata": [[]] * 600_000}, 413),
        ("/v1/completions", b" " * (MAX_BODY_BYTES + 1), 413),
    ]
    calls += [
        ("/v1/chat/completions", {"messages": messages}, 400) for messages in ([], [{"role": "king", "content": ""}])
    ]
    for path, body, expected in calls:
        status, text = split.http(path, body)
        assert status == expected and json.loads(text)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("role", "prompt_tokens"), [("context", WINDOW - 10), ("generation", 10)])
def test_a_client_that_hangs_up_frees_its_blocks_on_both_workers(split, stream, role, prompt_tokens):
    split.wait_until_idle()
    counter = "prompt_tokens_computed" if role == "context" else "tokens_generated"
    before, (worker,) = split.total(counter, role), split.workers(role)
    body = {
        "prompt": some_tokens(prompt_tokens),
        "max_tokens": WINDOW - prompt_tokens,
        "ignore_eos": True,
        "stream": stream,
        "cache_salt": str(stream),
    }
    connection = http.client.HTTPConnection(urlsplit(split.url).netloc)
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_until(lambda: split.total(counter, role) > before, "the work has begun")
    assert split.total("used_blocks", role) > 0 and split.total("active_requests", role) == 1
    with frozen(worker["pid"]):  # so that it cannot simply finish first
        connection.close()
        split.http("/health")
    split.wait_until_idle()
    whole = prompt_tokens if role == "context" else body["max_tokens"] - 1  # the context worker draws the first
    assert split.total(counter, role) - before < whole
