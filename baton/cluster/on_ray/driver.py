"""Deploys the Serve application on a running Ray, reports on its start, and drains it when a signal comes."""

import contextlib
import logging
import os
import signal
import socket
import time
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from baton.api.http import reserve_port
from baton.cluster.on_ray import NO_HAPROXY
from baton.cluster.on_ray.app import bind, ingress_variables, live_nodes
from baton.cluster.on_ray.demands import make_demands
from baton.cluster.on_ray.replica import cause_in
from baton.cluster.on_ray.router import RouterState
from baton.cluster.start_stop import Shutdown, announce_drain, report_address, start_timeout_error
from baton.config.plan import ClusterPlan
from baton.config.schema import ClusterConfig, WorkerConfig
from baton.config.summary import describe_plan, describe_ready
from baton.errors import SetupError
from baton.processes import stop_signals
from baton.protocol.messages import TRIAL_SECONDS

APP_NAME = "baton"
_POLL_SECONDS = 0.2
_NODE_CHECK_SECONDS = 2.0
_QUIET_WAIT_SECONDS = 30.0
_ASK_SECONDS = 10.0
_SHUTDOWN_ASK_SECONDS = 2.0
# This command closes the routers itself, which shows in /health, and waits for their requests.
_NO_WAIT_FOR_BALANCERS = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0"}
_QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Serve's controller warns of its own code
_SHARES_PORT = {"SERVE_SOCKET_REUSE_PORT_ENABLED": "1"}  # a joined Ray may have turned it off


class RayDriver:
    def __init__(self, config: ClusterConfig, outline: ClusterPlan, listener: socket.socket) -> None:
        self._config, self._outline = with_absolute_paths(config), outline
        self._listener, (self._host, self._port) = listener, listener.getsockname()[:2]
        self._demands = make_demands(config, outline, live_nodes())
        self._shutdown = Shutdown()

    def run(self, start_timeout_seconds: float) -> None:
        for number in stop_signals():
            signal.signal(number, self._shutdown.on_signal)
        deadline = time.monotonic() + start_timeout_seconds
        for demand in self._demands:
            print(f"  {demand.name} reserves {demand}", flush=True)
        with reserve_port(self._listener):  # or one of Ray's many sockets might get it before Serve's proxy does
            self._deploy()
        report_address(self._config, self._port)
        print("Starting; the first start on a machine also compiles the kernels.", flush=True)
        if states := self._wait_until_started(deadline, start_timeout_seconds):
            self._announce(states)
            self._wait_for_a_signal()
            self._drain()

    def _deploy(self) -> None:
        http, shared = self._outline.http, NO_HAPROXY | _NO_WAIT_FOR_BALANCERS
        options: dict[str, Any] = {"host": self._host, "port": self._port}
        if http.certfile:
            options |= {
                "ssl_certfile": os.path.abspath(http.certfile),
                "ssl_keyfile": os.path.abspath(http.keyfile or http.certfile),
            }
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        variables = shared | _QUIET | _SHARES_PORT | ingress_variables(self._config)
        try:
            serve.start(
                proxy_location="HeadOnly",
                http_options=options,
                logging_config={"log_level": "CRITICAL", "enable_access_log": False},
                controller_options={"runtime_env": {"env_vars": variables}},
            )
            app = bind(self._config, self._outline, self._demands, **shared)
            serve.run_many([serve.RunTarget(app, APP_NAME, "/")], wait_for_applications_running=False)
        except (ray.exceptions.RayError, RayServeException, RuntimeError, TimeoutError) as error:
            raise SetupError(f"Ray Serve did not start: {cause_in(str(error))}") from None

    def _wait_until_started(self, deadline: float, timeout_seconds: float) -> list[RouterState]:
        """Returns the routers' states once the cluster is ready, or none if a signal comes first."""
        remind_at, trials_end = time.monotonic() + _QUIET_WAIT_SECONDS, None
        while not self._shutdown.has_begun:
            late, now = self._late_deployments(), time.monotonic()
            states = [] if late else self._ask_routers("state")
            if refusal := next((state.refusal for state in states if state.refusal), None):
                raise SetupError(refusal)
            missing = {name: why for state in states for name, why in state.missing.items()}
            late += [why or name for name, why in missing.items()]
            if not late and len(states) == self._config.ray.router_replicas:
                trials_end = trials_end or now + 2 * TRIAL_SECONDS
                if now > trials_end or not any(state.is_trying_links for state in states):
                    return states
            elif now > deadline:
                raise start_timeout_error(timeout_seconds, late or ["router"])
            elif now > remind_at and late:
                print(f"Still waiting for {', '.join(late)}.", flush=True)
                remind_at = float("inf")
            time.sleep(_POLL_SECONDS)
        return []

    def _late_deployments(self) -> list[str]:
        status = serve.status().applications[APP_NAME]
        needs = {demand.name: f" (on {demand})" for demand in self._demands}
        for deployment in status.deployments.values():
            if deployment.status == "DEPLOY_FAILED":
                raise SetupError(cause_in(deployment.message))
        if status.status == "DEPLOY_FAILED":
            raise SetupError(cause_in(status.message))
        healthy = {name for name, deployment in status.deployments.items() if deployment.status == "HEALTHY"}
        return [name + needs.get(name, "") for name in [*needs, "router"] if name not in healthy]

    def _ask_routers(self, method: str, *args: Any, seconds: float = _ASK_SECONDS) -> list[Any]:
        """Calls a method of every router, and returns the answers of those that reply in time."""
        routers: DeploymentHandle = serve.get_deployment_handle("router", APP_NAME)
        with contextlib.suppress(ray.exceptions.RayError, RayServeException, TimeoutError):
            answers = routers.broadcast(method, *args).results(timeout_s=seconds, return_exceptions=True)
            return [answer for answer in answers if not isinstance(answer, BaseException)]
        return []

    def _announce(self, states: list[RouterState]) -> None:
        http, first = self._outline.http, states[0]
        notes = list(dict.fromkeys([*self._outline.notes, *first.plan.notes]))
        print(describe_plan(replace(first.plan, http=http, notes=notes, is_outline=False)))
        direct = sorted(state.direct_ingress for state in states if state.direct_ingress)
        rows = first.workers + [("direct", http.url(*address)) for address in direct]
        print(describe_ready(self._outline, self._port, rows), flush=True)

    def _wait_for_a_signal(self) -> None:
        own_node, check_at = ray.get_runtime_context().get_node_id(), 0.0
        while not self._shutdown.has_begun:
            if time.monotonic() > check_at:
                if not any(node["Alive"] and node["NodeID"] == own_node for node in ray.nodes()):
                    raise SetupError("Ray's head node has died")
                check_at = time.monotonic() + _NODE_CHECK_SECONDS
            time.sleep(_POLL_SECONDS)

    def _drain(self) -> None:
        def open_prompts() -> int:
            return sum(state.open_prompts for state in self._ask_routers("state", seconds=_SHUTDOWN_ASK_SECONDS))

        self._ask_routers("close", False, seconds=_SHUTDOWN_ASK_SECONDS)
        seconds = self._config.drain_timeout_seconds
        if not self._shutdown.stop.is_set():
            announce_drain(open_prompts(), seconds)
        deadline = time.monotonic() + seconds
        while not self._shutdown.stop.is_set() and time.monotonic() < deadline and open_prompts():
            time.sleep(_POLL_SECONDS)
        self._ask_routers("close", True, seconds=_SHUTDOWN_ASK_SECONDS)
        time.sleep(_POLL_SECONDS)  # for the last chunks to pass the proxy


def with_absolute_paths(config: ClusterConfig) -> ClusterConfig:
    """A copy of the settings with absolute paths, since Ray's processes run in another working directory."""

    def absolute(name: str | None) -> str | None:
        return os.path.abspath(path) if name and os.path.exists(path := os.path.expanduser(name)) else name

    def drafter_of(keys: WorkerConfig) -> dict[str, Any]:
        if not (own := keys.speculative_config) or not own.speculative_model:
            return {}
        return {"speculative_config": own.model_copy(update={"speculative_model": absolute(own.speculative_model)})}

    update: dict[str, Any] = {key: absolute(getattr(config, key)) for key in ("model", "tokenizer", "chat_template")}
    for key in ("request_log", "batch_dir"):  # which may not exist yet
        update[key] = (name := getattr(config, key)) and os.path.abspath(os.path.expanduser(name))
    update |= drafter_of(config)
    update |= {name: group.model_copy(update=drafter_of(group)) for name, group in config.groups.items()}
    update["prompt_adapters"] = {name: absolute(place) for name, place in config.prompt_adapters.items()}
    return config.model_copy(update={**update, "served_model_name": config.served_model_name or [config.model]})
