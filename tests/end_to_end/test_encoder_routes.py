"""Encoders behind a router."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import torch

from baton import Encoder
from tests.support.servers import Server, frozen, wait_until
from tests.support.tiny_encoders import LONGEST_INPUT, TEXTS, tokens_of

MANY = [tokens_of(1 + index * 7 % LONGEST_INPUT, index) for index in range(200)]


@pytest.fixture(scope="module")
def pair(bert, tmp_path_factory):
    """An encoder's cluster from a file that was written for a decoder: its two workers become equals."""
    with Server.cluster(tmp_path_factory.mktemp("pair"), bert, worker_timeout_seconds=240) as server:
        yield server.ready()


def vectors(server, inputs, **options):
    answer = server.client.embeddings.create(model=server.model, input=inputs, **options)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return torch.tensor([each.embedding for each in answer.data])


@pytest.mark.parametrize("inputs", ["the cat", TEXTS, MANY[3], MANY[:3]])
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "me"}])
def test_the_openai_client_gets_one_plain_workers_bits(pair, alone, inputs, options):
    assert torch.equal(vectors(pair, inputs, **options), alone.embed(inputs))


def test_each_input_has_a_timeline_under_the_answers_id(pair):
    answer = json.loads(pair.http("/v1/embeddings", {"input": ["the cat", "a"]})[1])
    records = json.loads(pair.http(f"/perf_metrics?request_id={answer['id']}")[1])
    assert sorted(record["prompt_tokens"] for record in records) == [3, 4] and not pair.workers("context")
    assert all([span["name"] for span in record["spans"]][:2] == ["queued", "prefill"] for record in records)
    assert "baton_worker_iteration_seconds_count" in pair.http("/metrics")[1]


def test_no_grammar_helper_is_started(pair):
    children = [" ".join(child.cmdline()) for child in psutil.Process(pair.process.pid).children()]
    assert children and not [each for each in children if "grammar_check" in each or "answer_check" in each]


def test_options_and_usage(pair, alone):
    text = "b " * 200
    expected = alone.embed(text, dimensions=8, truncate=True)
    assert torch.equal(vectors(pair, text, dimensions=8, extra_body={"truncate": True}), expected)
    usage = pair.client.embeddings.create(model=pair.model, input=["the cat", "a"]).usage
    assert (usage.prompt_tokens, usage.total_tokens) == (7, 7)
    told = json.loads(pair.http("/tokenize", {"prompt": "the cats"})[1])
    assert told["max_model_len"] == LONGEST_INPUT and "/v1/embeddings" in pair.output
    assert json.loads(pair.http("/detokenize", {"tokens": told["tokens"]})[1]) == {"prompt": "[CLS] the cats[SEP]"}


def test_the_router_balances_over_the_workers(pair, alone):
    before = [worker["prompt_tokens_computed"] for worker in pair.workers()]
    first, second = (worker["pid"] for worker in pair.workers())
    # Both stand still while the inputs are placed, or the one that happens to run faster would rightly get more.
    with ThreadPoolExecutor() as clients, frozen(first), frozen(second):
        answer = clients.submit(vectors, pair, MANY)
        wait_until(lambda: pair.router_info()["queued_prompts"] == len(MANY), "all are queued")
    assert torch.equal(answer.result(), alone.embed(MANY))
    done = [worker["prompt_tokens_computed"] - was for worker, was in zip(pair.workers(), before, strict=True)]
    assert sum(done) == sum(map(len, MANY)) and min(done) > 0.48 * sum(done)


@pytest.mark.parametrize(
    ("path", "body", "status", "problem"),
    [
        ("/v1/embeddings", {"input": ["a", "b " * 200]}, 400, "input[1] has 202 tokens, and the limit is 150"),
        ("/v1/embeddings", {"input": "b" * (2**20 + 1)}, 400, "characters"),
        ("/v1/embeddings", {"input": ["a", ""]}, 400, "item 1 is empty"),
        ("/v1/embeddings", {"input": []}, 400, "is empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "the limit is 2048"),
        ("/v1/embeddings", {"input": [1.5]}, 400, "must be a string"),
        ("/v1/embeddings", {"input": [-1]}, 400, "from 0 to 159"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "dimension": 3}, 400, "did you mean"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "not served here"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "gives embeddings, not scores; use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": []}, 400, "gives embeddings, not text"),
    ],
)
def test_refusals(pair, path, body, status, problem):
    code, text = pair.http(path, body)
    assert code == status and problem in json.loads(text)["error"]["message"]


def test_a_decoder_says_that_it_gives_no_embeddings(plain):
    status, text = plain.http("/v1/embeddings", {"input": "a"})
    assert status == 400 and "gives text, not embeddings" in text


def test_a_hang_up_cancels_what_has_not_run(pair):
    body, url = json.dumps({"input": [MANY[21]] * 2000}).encode(), urlsplit(pair.url)
    first, second = (worker["pid"] for worker in pair.workers())
    before = pair.total("prompt_tokens_computed")
    with frozen(first), frozen(second):
        with socket.create_connection((url.hostname, url.port)) as client:
            client.sendall(b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
            wait_until(lambda: pair.router_info()["queued_prompts"] == 2000, "all are queued")
        wait_until(lambda: pair.router_info()["open_prompts"] == 0, "the router has noticed")
    pair.wait_until_idle()
    assert pair.total("prompt_tokens_computed") - before < 2000 * len(MANY[21])


def test_inputs_outlive_their_worker(pair, alone):
    victim = pair.workers()[0]["pid"]
    with ThreadPoolExecutor() as clients, frozen(victim):
        answer = clients.submit(vectors, pair, MANY)
        wait_until(lambda: pair.router_info()["queued_prompts"], "the stopped worker has its share")
        os.kill(victim, signal.SIGKILL)
    assert torch.equal(answer.result(), alone.embed(MANY)) and pair.router_info()["failovers"]


def test_reranking(scorer, tmp_path):
    with Server(tmp_path, "serve", scorer, "--port", 0) as server, Encoder(scorer, max_batch_size=1) as encoder:
        ranked = sorted(enumerate(encoder.score("the cat", TEXTS)), key=lambda pair: -pair[1])
        expected = [{"index": index, "relevance_score": score} for index, score in ranked]
        answer = json.loads(server.ready().http("/v1/rerank", {"query": "the cat", "documents": TEXTS})[1])
        assert answer["results"] == [{**each, "document": {"text": TEXTS[each["index"]]}} for each in expected]
        body = {"query": "the cat", "documents": [{"text": t} for t in TEXTS], "top_n": 2, "return_documents": False}
        assert json.loads(server.http("/v2/rerank", body)[1])["results"] == expected[:2]
        status, text = server.http("/rerank", {"query": "a", "documents": ["b", "c " * 147]})
        assert status == 400 and "documents[1] with the query has 151 tokens" in text


@pytest.mark.slow
def test_a_router_that_was_told_no_model_learns_the_pooling(bert, alone, tmp_path):
    with Server(tmp_path / "worker", "serve", bert, "--port", 0) as worker:
        groups = {"context_servers": {"num_instances": 0}, "generation_servers": {"urls": [worker.ready().url]}}
        (tmp_path / "router.yaml").write_text(json.dumps({"port": 0, **groups}))
        with Server(tmp_path, "disaggregated", "-c", "router.yaml", env={"XDG_CACHE_HOME": str(tmp_path)}) as router:
            assert torch.equal(vectors(router.ready(), TEXTS), alone.embed(TEXTS))
