"""What each parameter does, and faults that users of other servers have met: on one worker, and across the split."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import baton
from baton import SamplingParams
from tests.support.requests import EXACT, HELLO, PERSON, cached_tokens, guided_by, scripted
from tests.support.tiny_model import CONFIG, EOS, NUM_TOKENS, some_tokens


@pytest.fixture(params=["plain", "split"])
def server(request):
    return request.getfixturevalue(request.param)


def choice(server, **body):
    """Returns the only choice, having checked that its stream adds up to it."""
    body = {"seed": 0, "return_token_ids": True, **body}
    (whole,), parts = server.complete(**body)["choices"], [json.loads(e)["choices"][0] for e in server.events(**body)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [whole["finish_reason"]]
    return whole


def says(server, text, **body):
    return choice(server, **scripted(server, {"prompt": "x", **body}, text))


def token_of(server, text):
    (token,) = json.loads(server.http("/tokenize", {"prompt": text})[1])["tokens"]
    return token


def test_an_answer_that_ends_on_its_first_token(server):
    endings = [says(server, ""), says(server, "qz", max_tokens=1), says(server, "qz", stop="q")]
    assert [(c["text"], len(c["token_ids"]), c["finish_reason"]) for c in endings] == [
        ("", 1, "stop"),
        ("q", 1, "length"),
        ("", 1, "stop"),
    ]


def test_stop_strings(server):
    assert says(server, "abcd", stop=["cd", "b"])["text"] == "a"
    kept = says(server, "one two three", stop="e tw", include_stop_str_in_output=True)
    assert (kept["text"], kept["stop_reason"]) == ("one tw", "e tw")
    assert says(server, "q.z.y.", stop=".", min_tokens=2)["text"] == "q.z"


def test_characters_of_several_tokens_stream_whole(server):
    body = scripted(server, {"prompt": "x"}, "🦉霧🦉")
    assert [text for e in server.events(**body) if (text := json.loads(e)["choices"][0]["text"])] == ["🦉", "霧", "🦉"]
    assert says(server, "🦉霧🦉", max_tokens=6)["text"] == "🦉\ufffd"


def test_special_tokens_and_stop_tokens_in_the_text(server):
    assert [says(server, "q<|start|>z", skip_special_tokens=skip)["text"] for skip in (True, False)] == [
        "qz",
        "q<|start|>z",
    ]
    stopped = says(server, "qzy", stop_token_ids=[token_of(server, "z")], include_stop_str_in_output=True)
    assert (stopped["text"], stopped["stop_reason"]) == ("qz", token_of(server, "z"))


def test_min_tokens_counts_the_first_token(server):
    assert len(choice(server, prompt="x", logit_bias={str(EOS): 100}, min_tokens=1)["token_ids"]) == 2
    assert len(choice(server, prompt="x", logit_bias={str(EOS): 100}, min_tokens=20)["token_ids"]) == 20


def test_penalties_and_bias_are_the_usual_arithmetic(server, llm):
    options = {"repetition_penalty": 1.1, "frequency_penalty": -0.4, "presence_penalty": 0.3, "temperature": 0}
    options |= {"logit_bias": {"3": 2.5}, "max_tokens": 40, "ignore_eos": True}
    prompt = some_tokens(90)
    (output,) = llm.generate(prompt, SamplingParams(**options, return_generation_logits=True))[0].outputs
    for index, raw in enumerate(output.generation_logits):
        before = output.token_ids[:index]
        logits = RepetitionPenaltyLogitsProcessor(1.1)(torch.tensor([prompt + before]), raw[None].clone())[0]
        counts = torch.bincount(torch.tensor(before, dtype=torch.long), minlength=len(raw))
        logits += 0.4 * counts - 0.3 * (counts > 0) + 2.5 * (torch.arange(len(raw)) == 3)
        assert logits[:NUM_TOKENS].argmax() == output.token_ids[index]
    assert choice(server, prompt=prompt, **options)["token_ids"] == output.token_ids
    assert len(set(output.token_ids)) < 40  # so the counts mattered


def test_a_penalty_sees_the_context_workers_token(server, llm):
    raw = (
        llm.generate([9, 7], SamplingParams(max_tokens=1, return_generation_logits=True))[0]
        .outputs[0]
        .generation_logits[0]
    )
    # After a 7, token 8 comes second by a margin of 1. The script makes the first token a 7.
    ask = {
        "prompt": [9],
        "temperature": 0,
        "max_tokens": 2,
        "logit_bias": {"7": 50, "8": 49 + (raw[7] - raw[8]).item()},
    }
    ask |= {"request_id": f"1:{chr(256 + 7)}", "logits_processors": ["parrot"]}
    penalties = [{}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
    assert [choice(server, **ask, **penalty)["token_ids"] for penalty in penalties] == [[7, 7], [7, 8], [7, 8]]


def test_a_seed_of_zero_is_a_seed(server):
    first, second = (server.complete(prompt="x", seed=0) for _ in range(2))
    assert first["seed"] == 0 and first["choices"] == second["choices"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [-1]},
        {"prompt": [CONFIG["vocab_size"]]},
        {"prompt": ""},
        {"prompt": "\ud800"},
        {"prompt": "x", "temperature": float("nan")},
        {"prompt": [1] * CONFIG["max_position_embeddings"]},
    ],
    ids=range(6),
)
def test_input_that_crashes_other_servers_gets_a_400_and_no_worker_dies(server, body):
    before = [worker["pid"] for worker in server.workers()]
    assert server.http("/v1/completions", body)[0] == 400
    assert choice(server, prompt="x")["token_ids"] and [worker["pid"] for worker in server.workers()] == before


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_a_raw_tab_and_a_missing_required_name_are_not_admitted(server, backend):
    ask = {"guided_decoding_backend": backend}
    short = says(server, '"q\tz"', guided_json={"type": "string", "maxLength": 8}, **ask)
    assert short["finish_reason"] == "stop" and len(json.loads(short["text"])) <= 8
    named = says(server, "{}", guided_json={"type": "object", "required": ["q"]}, **ask)
    assert named["text"].lstrip("{ \t\r\n").startswith('"q"')


def test_min_p(server):
    assert choice(server, prompt="x", min_p=1)["text"] == choice(server, prompt="x", temperature=0)["text"]
    assert choice(server, prompt="x", min_p=1)["text"] != choice(server, prompt="x")["text"]


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_stop_tokens_under_a_grammar(server, backend):
    ask = {"guided_decoding_backend": backend, "response_format": guided_by({"const": "a b"})}
    for more in (
        {"min_tokens": 50},
        {"ignore_eos": True},
        {"stop_token_ids": [token_of(server, " ")]},
        {"logit_bias": {str(EOS): 100}},
    ):
        answer = choice(server, prompt="x", max_tokens=50, **ask, **more)
        assert (answer["text"], answer["finish_reason"], answer["stop_reason"]) == ('"a b"', "stop", None)
    digits = {
        "guided_decoding_backend": backend,
        "guided_regex": "[0-9]+",
        "logit_bias": {str(EOS): 100},
        "prompt": "x",
    }
    assert [
        len(choice(server, **digits, **more)["text"]) for more in ({}, {"min_tokens": 4}, {"ignore_eos": True})
    ] == [1, 4, 16]
    assert (
        choice(server, prompt="x", guided_decoding_backend=backend, guided_choice=[""], ignore_eos=True)["text"] == ""
    )


def test_a_model_that_favours_newlines_still_closes_its_object(server):
    answer = choice(
        server,
        prompt="x",
        response_format=guided_by(PERSON),
        logit_bias={str(token_of(server, "\n")): 100},
        max_tokens=2000,
    )
    assert answer["finish_reason"] == "stop" and "\n" * 32 in answer["text"] and json.loads(answer["text"])


def test_an_answer_that_slips_past_its_grammar_is_a_422_unless_lenient(server):
    # No grammar can see that a key comes twice, and the second hides the first.
    schema = {"type": "object", "additionalProperties": {"type": "null"}, "minProperties": 2}
    body = scripted(server, {"prompt": "x", "guided_json": schema}, '{"q":null,"q":null}')
    status, text = server.http("/v1/completions", body)
    assert (status, json.loads(text)["error"]["code"]) == (422, "schema_violation")
    *chunks, last = map(json.loads, server.events(**body))
    assert last["error"]["code"] == "schema_violation" and {c["choices"][0]["finish_reason"] for c in chunks} == {None}
    assert server.complete(**body, guided_decoding_lenient=True)["choices"][0]["finish_reason"] == "stop"
    server.wait_until_idle()


def test_echo_scores_a_prompt_with_no_new_token(server):
    text = "Grüße the <|start|>owl"
    scored, longer = (choice(server, prompt=text, echo=True, logprobs=2, max_tokens=count) for count in (0, 3))
    logprobs, count = scored["logprobs"], len(scored["logprobs"]["tokens"])
    assert (scored["text"], scored["finish_reason"], scored["token_ids"]) == (text, "length", [])
    assert (
        logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None and max(logprobs["token_logprobs"][1:]) < 0
    )
    assert logprobs["text_offset"][:8] == [0, 1, 2, 2, 3, 3, 4, 5] and logprobs["tokens"][7:10] == [
        " the",
        " ",
        "<|start|>",
    ]
    assert {key: values[:count] for key, values in longer["logprobs"].items()} == logprobs
    assert longer["logprobs"]["text_offset"][count] == len(text) and longer["logprobs"]["token_logprobs"][count] < 0
    assert longer["text"] == text + choice(server, prompt=text, max_tokens=3)["text"]
    assert choice(server, prompt=[token_of(server, " the")] * 2, echo=True, max_tokens=0)["text"] == " the the"


def test_truncation_keeps_the_end(server):
    assert choice(server, prompt="qwzyx", truncate_prompt_tokens=2, echo=True) == choice(server, prompt="yx", echo=True)


def test_a_list_of_prompts_is_each_prompt_alone(server):
    ask, prompts = {**EXACT, "seed": 1, "n": 2, "stop": list("abc")}, ["one", [5, 6], "three"]
    together, apart = server.complete(prompt=prompts, **ask), [server.complete(prompt=p, **ask) for p in prompts]
    assert together["choices"] == [
        {**c, "index": 2 * i + c["index"]} for i, a in enumerate(apart) for c in a["choices"]
    ]
    assert together["usage"]["total_tokens"] == sum(answer["usage"]["total_tokens"] for answer in apart)
    *chunks, closing = map(json.loads, server.events(prompt=prompts, **ask, stream_options={"include_usage": True}))
    texts = ["".join(c["choices"][0]["text"] for c in chunks if c["choices"][0]["index"] == i) for i in range(6)]
    assert texts == [c["text"] for c in together["choices"]] and closing["choices"] == []


def test_requests_with_the_same_id_keep_their_own_answers(server):
    def text(seed, **more):
        return server.complete(prompt="x", seed=seed, max_tokens=100, **more)["choices"][0]["text"]

    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(lambda seed: text(seed, request_id="same"), range(8))) == list(map(text, range(8)))


def test_tokenize_detokenize_and_version(split):
    def post(path, **body):
        return json.loads(split.http(path, body)[1])

    chat = post("/tokenize", messages=HELLO)
    assert (
        chat["count"] == split.complete(messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"] < chat["max_model_len"]
    )
    assert post("/detokenize", tokens=chat["tokens"])["prompt"] == "<|start|>user\nHello<|end|>\n<|start|>assistant\n"
    assert post("/tokenize", messages=HELLO, add_generation_prompt=False)["count"] < chat["count"]
    for path, body in [("/tokenize", {}), ("/detokenize", {"tokens": [NUM_TOKENS]}), ("/detokenize", {"tokens": [-1]})]:
        assert split.http(path, body)[0] == 400
    assert json.loads(split.http("/version")[1]) == {"version": baton.__version__}


def test_cors_is_for_the_listed_origins_alone(split, plain):
    def allowed(server, origin):
        with urllib.request.urlopen(
            urllib.request.Request(f"{server.url}/v1/models", headers={"Origin": origin})
        ) as answer:
            return answer.headers["Access-Control-Allow-Origin"]

    assert allowed(split, "https://app.example") == "https://app.example"
    assert allowed(split, "https://other.example") is allowed(plain, "https://app.example") is None


def test_each_prompt_of_a_list_has_its_own_seed_and_can_be_replayed(split):
    body = {"prompt": ["Once", "Once"], "temperature": 1, "ignore_eos": True, "return_token_ids": True}
    drawn = split.complete(**body)
    first, second = (choice["token_ids"] for choice in drawn["choices"])
    assert first != second and split.complete(**body, seed=drawn["seed"])["choices"] == drawn["choices"]
    alike = split.complete(**body, seed=drawn["seed"][1])
    assert [choice["token_ids"] for choice in alike["choices"]] == [second] * 2 and alike["seed"] == drawn["seed"][1]
    events = map(json.loads, split.events(**body, seed=drawn["seed"]))
    assert {(event["choices"][0]["index"], event["seed"]) for event in events} == set(enumerate(drawn["seed"]))
    for seed in ([1], [1, "2"], [[1], 2]):
        status, text = split.http("/v1/completions", {**body, "seed": seed})
        assert status == 400 and "seed" in text


def test_echo_spells_the_special_tokens_of_a_prompt_of_ids(split):
    tokens = json.loads(split.http("/tokenize", {"prompt": "<|start|>a<|end|>"})[1])["tokens"]
    (choice,) = split.complete(prompt=tokens, echo=True, max_tokens=0, logprobs=0)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<|start|>a<|end|>", [0, 9, 10])


def test_continuous_usage_is_in_every_chunk(split):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = map(json.loads, split.events(prompt="a", max_tokens=3, ignore_eos=True, stream_options=options))
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]


def test_only_allowed_tokens_are_drawn_and_no_bad_word_is_written(split):
    letters = json.loads(split.http("/tokenize", {"prompt": "xyz"})[1])["tokens"]
    body = {"prompt": "x", "allowed_token_ids": letters, "temperature": 50, "seed": 0, "max_tokens": 200}
    free, banning = (split.complete(**body, bad_words=words)["choices"][0]["text"] for words in ([], ["xy", "zzx"]))
    assert set(free) == set(banning) == set("xyz") and "xy" in free and "zzx" in free
    assert "xy" not in banning and "zzx" not in banning and "zz" in banning
    assert split.complete(**body, guided_regex="[a-x]{3}")["choices"][0]["text"] == "xxx"
    status, text = split.http("/v1/completions", {**body, "guided_regex": "a"})
    assert status == 400 and "allowed_token_ids" in text


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "yes"', "disable_any_whitespace": False}}, "yes"),
        ({"structured_outputs": {"choice": ["a", "b"]}, "grammar": ""}, "a|b"),
        ({"structured_outputs": {"regex": "[0-9]{4}"}}, "[0-9]{4}"),
        ({"structured_outputs": {"json": '{"enum": [12]}'}}, "12"),
        ({"structured_outputs": {"json_object": True}}, "(?s){.*"),
    ],
)
def test_other_servers_spellings_of_a_format(split, keys, pattern):
    assert re.fullmatch(pattern, split.complete(prompt="a", seed=0, **keys)["choices"][0]["text"])


def test_without_cache_prompt_a_prompt_is_computed_again(split):
    body = {"prompt": "A prompt that is sent more than once. " * 3, "max_tokens": 2}
    assert [cached_tokens(split.complete(**body, cache_prompt=each)) > 32 for each in (True, True, False)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "'whitespace_pattern'"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"thinking_token_budget": 0}, "only to a chat"),
    ],
)
def test_a_parameter_that_cannot_take_effect_is_named(split, keys, named):
    status, text = split.http("/v1/completions", {"prompt": "a", **keys})
    assert status == 400 and named in json.loads(text)["error"]["message"]
