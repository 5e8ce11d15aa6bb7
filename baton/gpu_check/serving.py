"""Real clusters, each a router and its workers on loopback, whose answers must equal those of one plain worker."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, TextIO

from baton.errors import SetupError
from baton.gpu_check.card import second_card
from baton.gpu_check.checkpoints import write_byte_tokenizer, write_checkpoint
from baton.gpu_check.context import Context
from baton.gpu_check.engines import settings_for
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import SMALL_LLAMA
from baton.kernels.noise import some_tokens
from baton.lifeline import die_with_parent
from baton.processes import start_child

_MODEL, _ANSWERS = "served-model", "plain-answers.json"
_BYTES = 256  # the tokenizer's tokens
_STOP_SECONDS = 20
_HOUR_MS = 3_600_000
_ONE_INSTANCE = {"context_servers": {"num_instances": 0}}
_SAMPLINGS = (
    {"temperature": 0.9, "top_p": 0.9, "n": 2, "repetition_penalty": 1.3, "logit_bias": {"5": 2.0}},
    {"temperature": 0},
)


def record_plain_answers(context: Context) -> Iterator[Finding]:
    keys = SMALL_LLAMA.keys(context.options.is_tiny) | {"vocab_size": _BYTES}
    # On a card, its blocks are large enough for a link's rate to mean something.
    keys |= context.sized({"num_hidden_layers": 4, "num_key_value_heads": 8}, {})
    settings_for(context.folder / _MODEL, keys, context.options.dtype)
    write_checkpoint(context.folder / _MODEL, context.options.dtype)
    write_byte_tokenizer(context.folder / _MODEL)
    with _cluster(context, "plain", {**_ONE_INSTANCE, "cuda_graph_config": None}, reuses_blocks=False) as url:
        answers = _answers(context, url)
    (context.folder / _ANSWERS).write_text(json.dumps(answers))
    lengths = [len(choice["token_ids"]) for answer in answers for choice in answer]
    yield Finding("answers", f"one worker without graphs made {sum(lengths)} tokens", set(lengths) == {_new(context)})


def check_layout(context: Context, layout: str) -> Iterator[Finding]:
    own, other = context.options.gpu, second_card(context)
    cards = [own] if other is None else [own, other]
    if layout == "ranks":
        keys: dict[str, Any] = {**_ONE_INSTANCE, "tensor_parallel_size": 2, "gpus": cards}
        how = "from two ranks " + ("that share a card, without NCCL" if other is None else "on two cards, with NCCL")
    else:
        keys = {
            "context_servers": {"gpus": cards[:1], "max_num_tokens": context.sized(200, 13), "cuda_graph_config": None},
            "generation_servers": {"gpus": cards[-1:]},
            "cache_transceiver_config": {"backend": "zmq" if layout == "zmq" else "default"},
        }
        how = f"from two workers on {len(cards)} card(s)"
    expected = json.loads((context.folder / _ANSWERS).read_text())
    with _cluster(context, layout, keys) as url:
        same = sum(ours == plain for ours, plain in zip(_answers(context, url), expected, strict=True))
        yield Finding("answers", f"{same} of {len(expected)} equal one plain worker's, {how}", same == len(expected))
        if layout != "ranks":
            yield from _handoff(url, layout)


def _handoff(url: str, transport: str) -> Iterator[Finding]:
    info = _ask(f"{url}/cluster_info")
    (reader,), failed = info["current_workers"]["generation_servers"], info["router"]["failed_links"]
    blocks, again, used = reader["blocks_received"], reader["recomputed_requests"], reader["transport"]
    text = f"{blocks} blocks came over {used}; {again} prompts were computed again"
    text += "".join(f"; {link['problem']}" for link in failed)
    yield Finding("handoff", text, blocks > 0 and used == transport and not again and not failed)
    for link in _ask(f"{url}/status")["links"]:
        text = f"{link['reader']} reads {link['source']} at {link['bytes_per_second'] / 1e6:,.1f} MB/s"
        yield Finding("link", text + (f", which is slow: {link['why_slow']}" if link["why_slow"] else ""), None, link)


def _new(context: Context) -> int:
    return context.sized(24, 2)


def _answers(context: Context, url: str) -> list[Any]:
    body = {"prompt": some_tokens(context.sized(700, 19), _BYTES), "max_tokens": _new(context), "seed": 1}
    body |= {"logprobs": 3, "return_token_ids": True, "ignore_eos": True}
    return [_ask(f"{url}/v1/completions", body | sampling)["choices"] for sampling in _SAMPLINGS]


def _ask(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@contextlib.contextmanager
def _cluster(context: Context, name: str, keys: dict[str, Any], reuses_blocks: bool = True) -> Iterator[str]:
    """Starts a cluster that hands every prompt off, and gives its URL. The part's deadline bounds every wait."""
    tokens = context.sized(1024, 24)
    pool = {"max_tokens": 16 * tokens, "tokens_per_block": context.sized(32, 16), "enable_block_reuse": reuses_blocks}
    common = {
        "model": str(context.folder / _MODEL),
        "hostname": "127.0.0.1",
        "port": 0,
        "device": "cuda",
        "gpus": [context.options.gpu],
        "max_seq_len": tokens,
        "max_batch_size": context.sized(4, 2),
        "kv_cache_config": pool,
        "lend_idle_workers": False,
        "slo": {"ttft_ms": _HOUR_MS, "itl_ms": _HOUR_MS},
    }
    file, log = (context.folder / f"cluster-{name}.{kind}" for kind in ("yaml", "log"))
    file.write_text(json.dumps(common | keys))
    # The cluster has keys and ports of its own. It stays in this process's group, which the parent ends as one.
    env = {key: value for key, value in os.environ.items() if not key.startswith("BATON_") or "CACHE" in key}
    with log.open("wb") as output:
        options: dict[str, Any] = {"stdout": output, "stderr": output, "env": env, "start_new_session": False}
        server = start_child("baton", "disaggregated", "-c", str(file), preexec_fn=die_with_parent, **options)
    with log.open(errors="replace") as printed:
        try:
            yield _url_of(server, printed)
        finally:
            server.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()
            sys.stderr.write(printed.read())


def _url_of(server: subprocess.Popen[bytes], printed: TextIO) -> str:
    """Waits until the cluster is ready, and passes on what it prints meanwhile."""
    text = ""
    while not (ready := re.search(r"Ready at (\S+)\s", text)):
        time.sleep(0.1)
        has_ended = server.poll() is not None
        print(more := printed.read(), end="", file=sys.stderr, flush=True)
        text += more
        if has_ended:
            raise SetupError(f"the cluster did not start: {text.strip().splitlines()[-1] if text else 'no output'}")
    return ready[1]
