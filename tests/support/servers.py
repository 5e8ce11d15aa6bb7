"""Real `baton` processes, started as a user starts them."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
import yaml

BATON = [sys.executable, "-m", "baton"]
PATIENCE_SECONDS = 240  # only a failing test waits this long

# Measured times then decide nothing: every prompt is handed off whole, in chunks of `max_num_tokens`.
NO_TARGETS = {"slo": {"ttft_ms": 3_600_000, "itl_ms": 3_600_000}}
FORCED_HANDOFF = {"lend_idle_workers": False, **NO_TARGETS}
ALWAYS_LOADS = {"load_policy": "always"}  # of kv_cache_config
AS_SHIPPED = dict.fromkeys(FORCED_HANDOFF)


def wait_until(condition, what):
    """Returns the condition's first true result. A long wait polls seldom, to leave the cores to the servers."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE_SECONDS, f"gave up waiting until {what}"
        time.sleep(min(0.02 + waited / 20, 0.5))
    return result


def free_port_range(count):
    """Returns the first of `count` free ports in a row, below those that the system gives out by itself."""
    while True:
        first = random.SystemRandom().randrange(20000, 30000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def listening(processes):
    """Returns the (host, port) of each TCP port that the processes listen on."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found |= {tuple(each.laddr) for each in process.net_connections("tcp") if each.status == "LISTEN"}
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: is_stopped(pid), "the process has stopped")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


class Server:
    """A `baton` command, run in `folder`. A worker takes seconds of CPU to start, so prefer a shared server."""

    def __init__(self, folder, *args, env=None, command=BATON):
        self.folder, self.headers, self._log = folder, {}, folder / "server.log"
        folder.mkdir(parents=True, exist_ok=True)
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parent / "plugins"), os.environ.get("PYTHONPATH")]))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, args)],
                stdout=log,
                stderr=log,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": paths, **(env or {})},
                start_new_session=True,
            )

    @classmethod
    def cluster(cls, folder, model, env=None, **settings):
        """A cluster that hands every prompt off, unless `settings` include `AS_SHIPPED`."""
        folder.mkdir(parents=True, exist_ok=True)
        keys = {"model": str(model), "port": 0, **FORCED_HANDOFF, **settings}
        if keys["slo"] and "urls" not in keys.get("generation_servers", ()):
            keys["kv_cache_config"] = ALWAYS_LOADS | keys.get("kv_cache_config", {})
        (folder / "cluster.yaml").write_text(yaml.safe_dump(keys))
        return cls(folder, "disaggregated", "-c", "cluster.yaml", env=env)

    @classmethod
    def serve(cls, folder, model, *flags, env=None, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "keys.yaml").write_text(yaml.safe_dump(settings))
        return cls(folder, "serve", model, "--port", 0, "--extra_llm_api_options", "keys.yaml", *flags, env=env)

    @classmethod
    def router(cls, folder, model, context, generation, env=None, **settings):
        """A router that joins the servers at two URLs. It starts no worker, so it costs little."""
        groups = {"context_servers": {"urls": [context]}, "generation_servers": {"urls": [generation]}}
        return cls.cluster(folder, model, env, **groups, **settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE_SECONDS)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_output(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return wait_until(found, f"the server prints {pattern}")

    def ready(self, api_key=None):
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.url = self.wait_for_output(r"Ready at (\S+)")[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key or "none", max_retries=0)
        self.model = self.client.models.list().data[0].id
        return self

    def http(self, path, body=None):
        """Returns the response's status and text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            with self._open(path, data) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def complete(self, **body):
        status, text = self.http("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
        assert status == 200, text
        return json.loads(text)

    def events(self, path=None, **body):
        """Yields the raw events of a streamed completion, as they arrive."""
        data = json.dumps({**body, "stream": True}).encode()
        path = path or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        with self._open(path, data) as response:
            yield from (line[6:] for line in response if line.startswith(b"data: {"))

    def workers(self, role=None):
        groups = json.loads(self.http("/cluster_info")[1])["current_workers"]
        return groups[f"{role}_servers"] if role else groups["context_servers"] + groups["generation_servers"]

    def router_info(self):
        return json.loads(self.http("/cluster_info")[1])["router"]

    def total(self, counter, role=None):
        return sum(worker[counter] for worker in self.workers(role))

    def wait_until_idle(self):
        wait_until(lambda: self.total("used_blocks") == self.total("active_requests") == 0, "every block is back")

    def _open(self, path, data):
        return urllib.request.urlopen(
            urllib.request.Request(self.url + path, data, self.headers), None, PATIENCE_SECONDS
        )

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def wait_until_saved(server):
    server.wait_until_idle()
    wait_until(
        lambda: not any(t["is_saving"] for w in server.workers() for t in w["cache_tiers"].values()), "all is saved"
    )
