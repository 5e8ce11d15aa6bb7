"""Works out the resources that each worker asks Ray for. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from baton.config.plan import ClusterPlan
from baton.config.schema import ClusterConfig
from baton.router.settings import Role

_SMALLEST_SHARE = 1 / 1024  # Ray counts in ten-thousandths


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    labels: dict[str, str] | None = None  # None: unknown, and taken to match


@dataclass(frozen=True)
class ResourceDemand:
    """The resources that one worker reserves. They are one bundle for each of its nodes."""

    name: str
    roles: frozenset[Role]
    threads: int  # of each rank
    ranks: int  # this and the next two are for each node
    cpus: float
    gpus: float
    labels: dict[str, str] = field(default_factory=dict)
    nodes: int = 1
    leader_node: int = 0  # which of them has the worker's own process, and the first bundle

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def may_run_on(self, node: Node) -> bool:
        has_labels = node.labels is None or self.labels.items() <= node.labels.items()
        return has_labels and node.cpus > 0 and (node.gpus > 0 or not self.gpus)

    def __str__(self) -> str:
        labels = ", ".join(f"{key}={value}" for key, value in self.labels.items())
        gpus = f" and {self.gpus:g} GPU(s)" if self.gpus else ""
        place = f" on each of {self.nodes} nodes" if self.nodes > 1 else " on a node" if labels else ""
        return f"{self.cpus:g} CPU(s){gpus}{place}" + (f" with {labels}" if labels else "")


def make_demands(config: ClusterConfig, outline: ClusterPlan, nodes: list[Node]) -> list[ResourceDemand]:
    """Returns what each launched worker reserves, leaving room for those that the autoscaler may add.

    Workers with no `num_threads` get the most threads at which all fit. If even one is too many, each reserves less.
    """
    demands, is_elastic = [], []
    for worker in outline.launched:
        (role,) = worker.roles
        keys = config.groups_by_role[role].over(config)
        engine = worker.settings.engine
        ranks, threads = engine.ranks_per_node, worker.settings.threads if keys.num_threads else 1
        labels = getattr(config.ray, f"{role}_labels")
        demand = ResourceDemand(worker.settings.name, worker.roles, threads, ranks, threads * ranks, ranks, labels)
        demand = replace(demand, nodes=engine.nodes.count, leader_node=engine.parallel.leader // ranks)
        if keys.device == "cpu" or (keys.device == "auto" and not any(map(demand.may_run_on, nodes))):
            demand = replace(demand, gpus=0)
        demands.append(demand)
        is_elastic.append(not keys.num_threads and not demand.gpus)

    count = len(demands)
    if demands and config.autoscaling and (spares := (config.autoscaling.max_instances or 0) - count) > 0:
        largest = max(range(count), key=lambda at: (demands[at].nodes, demands[at].gpus, demands[at].cpus))
        demands, is_elastic = demands + [demands[largest]] * spares, is_elastic + [is_elastic[largest]] * spares

    def with_threads(threads: int) -> list[ResourceDemand]:
        return [
            replace(demand, threads=threads, cpus=threads * demand.ranks)
            if elastic and sum(map(demand.may_run_on, nodes)) >= demand.nodes
            else demand
            for demand, elastic in zip(demands, is_elastic, strict=True)
        ]

    most = int(max((node.cpus for node in nodes), default=1)) if any(is_elastic) else 1
    demands = next((tried for each in range(most, 1, -1) if _fits(tried := with_threads(each), nodes)), demands)
    if not config.ray.oversubscribe:
        return demands[:count]
    # GPUs first, with the CPUs left out of account.
    roomy = [replace(node, cpus=math.inf if node.cpus else 0) for node in nodes]
    demands = _shrink(demands, roomy, lambda demand, share: replace(demand, gpus=_round_gpus(demand.gpus * share)))
    return _shrink(demands, nodes, lambda demand, share: replace(demand, cpus=_round_down(demand.cpus * share)))[:count]


def _shrink(
    demands: list[ResourceDemand], nodes: list[Node], scale: Callable[[ResourceDemand, float], ResourceDemand]
) -> list[ResourceDemand]:
    share = 1.0
    while share >= _SMALLEST_SHARE:
        if _fits(scaled := [scale(demand, share) for demand in demands], nodes):
            return scaled
        share = 1 / (1 / share + 1) if share > 1 / 16 else share / 2
    return demands


def _round_down(amount: float) -> float:
    return math.floor(amount * 10_000 + 1e-6) / 10_000


def _round_gpus(amount: float) -> float:
    """Rounds down to what Ray gives out: whole GPUs, or a fraction of one."""
    return math.floor(amount) if amount >= 1 else _round_down(amount)


def _fits(demands: list[ResourceDemand], nodes: list[Node]) -> bool:
    """Whether the workers fit on the nodes. One that too few nodes suit will wait for more, and is left out."""
    free = list(nodes)
    for demand in sorted(demands, key=lambda demand: (not demand.labels, -demand.gpus, -demand.cpus)):
        suited = [index for index, node in enumerate(nodes) if demand.may_run_on(node)]
        if len(suited) >= demand.nodes:
            able = [i for i in suited if free[i].cpus + 1e-6 >= demand.cpus and free[i].gpus + 1e-6 >= demand.gpus]
            if len(able) < demand.nodes:
                return False
            for index in sorted(able, key=lambda i: -free[i].cpus)[: demand.nodes]:  # Ray spreads them out too
                free[index] = Node(free[index].cpus - demand.cpus, free[index].gpus - demand.gpus)
    return True
