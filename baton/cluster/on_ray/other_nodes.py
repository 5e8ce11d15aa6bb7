"""The actors that run a worker's ranks on its other nodes, in the other bundles of its placement group."""

import asyncio
import secrets
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.on_ray.demands import ResourceDemand
from baton.cluster.on_ray.node_plan import plan_on_this_node
from baton.cluster.on_ray.replica import cause_in, starting
from baton.config.schema import ClusterConfig
from baton.distributed.agent import NodeAgent
from baton.errors import SetupError
from baton.runner.settings import EngineSettings


class NodeActor:
    async def start(
        self, config: ClusterConfig, demand: ResourceDemand, workers: int, node: int, key: str, name: str
    ) -> tuple[tuple[str, int], int]:
        """Returns the agent's address, and the most KV blocks that this node has room for."""
        with starting(config.logs, f"node {node} of {name}"):
            plan = await asyncio.to_thread(plan_on_this_node, config, demand, workers, node)
            settings = plan.launched[0].settings
            settings.network.enter()
            engine = replace(settings.engine, nodes=replace(settings.engine.nodes, key=key))
            self._agent = NodeAgent(engine, settings.threads)
            return self._agent.address, engine.num_blocks

    async def serve(self) -> None:
        await self._agent.serve()


class OtherNodes:
    """A worker's monitor keeps these through the worker's restarts. They begin to fetch the model at once."""

    def __init__(self, config: ClusterConfig, demand: ResourceDemand, workers: int, name: str) -> None:
        self._key, self._name = secrets.token_hex(32), name
        self._actors: dict[int, Any] = {}
        self._starts = {}
        for bundle, node in enumerate((node for node in range(demand.nodes) if node != demand.leader_node), 1):
            placement_group = ray.util.get_current_placement_group()
            assert placement_group
            place = PlacementGroupSchedulingStrategy(placement_group, bundle)
            kind: Any = ray.remote(NodeActor)
            actor = kind.options(num_cpus=demand.cpus, num_gpus=demand.gpus, scheduling_strategy=place).remote()
            self._actors[node] = actor
            self._starts[node] = actor.start.remote(config, demand, workers, node, self._key, name)

    async def added_to(self, engine: EngineSettings) -> EngineSettings:
        """Returns the leader's settings with its agents, and with a pool that fits every node."""
        agents, blocks = {}, engine.num_blocks
        for node, start in self._starts.items():
            try:
                agents[node], most_blocks = await start
            except ray.exceptions.RayError as error:
                raise SetupError(f"on another node of {self._name}: {cause_in(str(error))}") from None
            blocks = min(blocks, most_blocks)
        return replace(engine, num_blocks=blocks, nodes=replace(engine.nodes, key=self._key, agents=agents))

    async def keep(self) -> None:
        """Runs the agents, and raises once one is lost."""
        try:
            await asyncio.gather(*(actor.serve.remote() for actor in self._actors.values()), asyncio.Future())
        except ray.exceptions.RayError:
            raise SetupError(f"{self._name} has lost one of its nodes") from None

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
