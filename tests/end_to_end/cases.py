"""Requests that exercise every feature, for comparing a cluster's bits with one plain worker's."""

from concurrent.futures import ThreadPoolExecutor

from baton.models.config import read_model_config
from tests.support.requests import EXACT, HELLO, PERSON, TOOLS, as_base64, bits, cached_tokens, guided_by
from tests.support.servers import Server
from tests.support.tiny_model import CONFIG, EOS, noise, some_tokens

UNIQUE = {"properties": {"a": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}}, "required": ["a"]}


def answered_cases(plain, has_experts=False):
    """Returns each request's body by name, with the plain worker's answer to that request alone."""
    base = {**EXACT, "prompt": some_tokens(40), "max_tokens": 24, "seed": 0, "temperature": 0}
    bodies = {}
    for length in (1, 15, 16, 17, 31, 32, 33, 49, 50, 51, 127, 128, 129, 300):
        prompt = some_tokens(length, seed=length)
        bodies[f"greedy {length}"] = {"prompt": prompt}
        bodies[f"sampled {length}"] = {"prompt": prompt, "temperature": 1.2, "seed": length}
    bodies |= {
        "top_k and top_p": {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": -5},
        "long answer": {"temperature": 1, "max_tokens": 300, "ignore_eos": True},
        "guided greedy": {"response_format": guided_by(PERSON), "max_tokens": 300},
        "guided sampled": {"response_format": guided_by(PERSON), "max_tokens": 300, "temperature": 1, "seed": 3},
        "json_object": {"response_format": {"type": "json_object"}, "temperature": 1},
        "guided one token": {"response_format": guided_by(PERSON), "max_tokens": 1},
        "one token": {"max_tokens": 1, "temperature": 1},
        "two tokens": {"max_tokens": 2, "temperature": 1},
        "grammar ends at once": {"response_format": {"type": "json", "schema": {"enum": [1, 2, 3]}}, "temperature": 1},
        "chat": {"prompt": None, "messages": [{"role": "user", "content": "Grüße 🦉"}], "logprobs": True},
        "urgent": {"priority": -1, "user": "another", "temperature": 1},
        "patient": {"priority": 5, "prompt": some_tokens(200)},
        "salted": {"cache_salt": "tenant"},
        "prompt logprobs": {"prompt": some_tokens(300), "prompt_logprobs": 2},
        "n": {"n": 6, "temperature": 1, "stop": list("abcdefgh")},
        "n guided": {"n": 3, "temperature": 1, "response_format": guided_by(PERSON), "max_tokens": 100},
        "n of one token": {"n": 3, "temperature": 1, "max_tokens": 1},
        "beams": {"use_beam_search": True, "best_of": 5, "n": 2},
        "beams guided": {"use_beam_search": True, "n": 3, "response_format": guided_by(PERSON), "max_tokens": 100},
        "processors": {"logits_processors": ["ramp", "no_repeats"], "temperature": 1, "n": 2},
        "beams with a processor": {"logits_processors": ["no_repeats"], "use_beam_search": True, "best_of": 3},
        "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.2, "temperature": 1},
        "bias and min_p": {"logit_bias": {"5": 4.5, str(EOS): 100}, "min_tokens": 9, "min_p": 0.1, "temperature": 1},
        "beams with penalties": {"use_beam_search": True, "best_of": 3, "repetition_penalty": 2, "min_tokens": 5},
        "echo": {"echo": True, "max_tokens": 3},
        "xgrammar": {"response_format": guided_by(PERSON), "guided_decoding_backend": "xgrammar", "max_tokens": 200},
        "regex": {"guided_regex": "[a-f]{3,9}-\\d+", "temperature": 1},
        "ebnf": {"guided_grammar": 'root ::= "(" root ")" | "x"', "temperature": 1},
        "tools": {
            "prompt": None,
            "messages": HELLO,
            "logprobs": True,
            "tools": TOOLS,
            "tool_choice": "required",
            "max_tokens": 150,
        },
        "a relaxed tool": {
            "prompt": None,
            "messages": HELLO,
            "logprobs": True,
            "tools": [{"type": "function", "function": {"name": "f", "parameters": UNIQUE}}],
            "tool_choice": "required",
            "max_tokens": 90,
        },
        "banned tokens": {"allowed_token_ids": list(range(60, 75)), "bad_words": ["a", "bc"], "temperature": 2, "n": 2},
        "beams with banned tokens": {
            "allowed_token_ids": [64, 65, 66],
            "bad_words": ["bb"],
            "use_beam_search": True,
            "n": 2,
        },
        "not cached": {"cache_prompt": False, "prompt_cache_key": "a conversation"},
        "a seed for each prompt": {"prompt": ["Once", "Once"], "seed": [1, 2], "temperature": 1},
        "a special stop": {"stop": "<|start|>", "logit_bias": {str(EOS - 1): 5}, "temperature": 1, "n": 3},
        "adapter": {"prompt_adapter": "pirate"},
    }
    if has_experts:
        for name in ("sampled 300", "long answer", "guided sampled", "one token", "n", "beams"):
            bodies[f"{name}, with its experts"] = {**bodies[name], "return_routed_experts": True}
    for seed in (1, 2):
        table, virtual = as_base64(noise(20, CONFIG["hidden_size"], seed=seed)), CONFIG["vocab_size"]
        bodies[f"table {seed}"] = {
            "prompt": [5, *range(virtual, virtual + 20), *some_tokens(20), virtual],
            "prompt_embedding_table": table,
        }

    def seed_where_first(is_wanted):
        def first(seed):
            return plain.complete(**{**base, "max_tokens": 1, "temperature": 50, "seed": seed})["choices"][0]

        return {"temperature": 50, "seed": next(seed for seed in range(5000) if is_wanted(first(seed)))}

    bodies["EOS at once"] = seed_where_first(lambda choice: choice["token_ids"] == [EOS])
    bodies["EOS ignored"] = {**bodies["EOS at once"], "ignore_eos": True}
    bodies["stop string at once"] = {**seed_where_first(lambda choice: choice["text"] == "the"), "stop": "h"}
    text = plain.complete(**{**base, **bodies["long answer"]})["choices"][0]["text"]
    bodies["stop string later"] = {**bodies["long answer"], "stop": text[30:33]}
    return {name: ({**base, **body}, bits(plain.complete(**{**base, **body}))) for name, body in bodies.items()}


def assert_same_alone_and_together(server, cases):
    """Returns how many prompt tokens came from the cache."""
    alone = {name: server.complete(**body) for name, (body, _) in cases.items()}
    with ThreadPoolExecutor(len(cases)) as clients:
        together = dict(zip(cases, clients.map(lambda case: server.complete(**case[0]), cases.values()), strict=True))
    for name, (_, expected) in cases.items():
        assert bits(alone[name]) == bits(together[name]) == expected, name
    server.wait_until_idle()
    return sum(map(cached_tokens, [*alone.values(), *together.values()]))


def plain_server(folder, model, registered, kv_dtype="auto"):
    keys = {"kv_cache_config": {"enable_block_reuse": False, "dtype": kv_dtype}, **registered}
    return Server.serve(folder / "plain", model, "--num_threads", 1, **keys)


def assert_every_feature_crosses(folder, model, registered, **keys):
    """Compares a cluster of these keys with a plain worker, and returns what the cluster printed."""
    with (
        plain_server(folder, model, registered, keys.get("kv_cache_config", {}).get("dtype", "auto")) as plain,
        Server.cluster(folder, model, **keys, **registered) as server,
    ):
        cases = answered_cases(plain.ready(), bool(read_model_config(model).experts))
        assert assert_same_alone_and_together(server.ready(), cases) > 0
        assert server.total("recomputed_requests") == 0 < server.total("blocks_received")
        return server.output
