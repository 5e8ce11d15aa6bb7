"""Chooses a layout for some workers or for a rate, and works out its machines, routers, connections and network."""

import math
from dataclasses import dataclass, field

from msgspec import Struct

from baton.config.launch_keys import MAX_ROUTERS
from baton.config.schema import MAX_INSTANCES
from baton.errors import SetupError
from baton.planner.deployment import ClusterLayout, Deployment
from baton.planner.predictions import Option, Predictor
from baton.router.settings import Role

_MOST_ROUTER_LOAD, _MOST_EVENT_LOAD = 0.7, 0.5  # of its one core
# Router CPU for a cache event, and for each worker that a placement compares, from `benchmarks/plan_at_scale.py`.
_CACHE_EVENT_SECONDS, _COMPARISON_SECONDS = 1e-6, 0.5e-6


@dataclass(frozen=True)
class LayoutChoice:
    layout: ClusterLayout
    goodput: float
    simulated: Option  # the layout itself, or a smaller one of its ratio


@dataclass
class Sizer:
    predictor: Predictor
    most_simulated: int  # workers. A larger cluster counts as several of that size
    options: dict[tuple[int, int], Option] = field(default_factory=dict)  # by context and generation workers

    def for_workers(self, workers: int, rate: float = 0.0) -> LayoutChoice:
        return self.scaled_to(self._best_of(min(workers, self.most_simulated), rate), workers)

    def scaled_to(self, option: Option, workers: int) -> LayoutChoice:
        share = option.layout.counts[Role.CONTEXT] / option.layout.workers
        contexts = [math.floor(workers * share), math.ceil(workers * share)]
        if option.best and option.best.fullest.startswith(Role.CONTEXT):  # a spare worker goes to the busier role
            contexts.reverse()
        return max((self._scaled(option, each, workers - each) for each in contexts), key=lambda each: each.goodput)

    def for_rate(self, rate: float) -> LayoutChoice:
        """Finds the fewest workers for a rate. Goodput is about in proportion to them, which gives each next guess."""
        most, too_few, enough = self.most_simulated, 0, None
        wanted = rate / self.predictor.rough_capacity(self.predictor.deployment.layout(0, 1))
        while too_few + 1 < (ceiling := enough.layout.workers if enough else most + 1):
            workers = min(max(math.ceil(wanted), too_few + 1), ceiling - 1)
            option = self._best_of(workers, rate)
            if option.goodput >= rate:
                enough = option
            else:
                too_few = workers
            # With no goodput at all, a split may yet help, or enough workers for requests that arrive together.
            wanted = workers * rate / option.goodput if option.goodput else 2 * workers
        if enough or not option.goodput:
            return LayoutChoice((option := enough or option).layout, option.goodput, option)
        counts = [math.ceil(count * rate / option.goodput) for count in option.layout.counts.values()]
        if max(counts) > MAX_INSTANCES:
            raise SetupError(
                f"{rate:g} requests/s would take {sum(counts):,} workers, and a cluster's limit is {MAX_INSTANCES:,} "
                "of each role; plan for a share of that rate, and run several clusters"
            )
        return self._scaled(option, *counts)

    def _best_of(self, workers: int, rate: float) -> Option:
        self.option(0, workers)
        if workers > 1:
            self.best_split(workers)
        tried = [option for option in self.options.values() if option.layout.workers == workers]
        return preferred(tried, rate, self.predictor.precision)

    def best_split(self, workers: int) -> Option:
        """Climbs from the ratio of the two phases' work, for as long as a neighbouring split is better."""
        prefill, decode, _ = self.predictor.seconds_a_request(self.predictor.deployment.layout(1, 1))
        context = min(max(1, round(workers * prefill / (prefill + decode))), workers - 1)
        while True:
            near = [each for each in (context, context - 1, context + 1) if 0 < each < workers]
            if (best := max(near, key=lambda each: self.option(each, workers - each).goodput)) == context:
                return self.option(context, workers - context)
            context = best

    def option(self, context: int, generation: int) -> Option:
        if (context, generation) not in self.options:
            layout = self.predictor.deployment.layout(context, generation)
            self.options[context, generation] = self.predictor.goodput(layout)
        return self.options[context, generation]

    def _scaled(self, option: Option, context: int, generation: int) -> LayoutChoice:
        pairs = zip((context, generation), option.layout.counts.values(), strict=True)
        times = min(count / simulated for count, simulated in pairs if simulated)
        layout = self.predictor.deployment.layout(context, generation) if generation else option.layout
        return LayoutChoice(layout, times * option.goodput, option)


def preferred(options: list[Option], rate: float, precision: float) -> Option:
    """Returns the smallest option that reaches `rate`, or else the best. A split must win by `precision`."""
    if rate and (enough := [option for option in options if option.goodput >= rate]):
        fewest = min(option.layout.workers for option in enough)
        options = [option for option in enough if option.layout.workers == fewest]
    return max(options, key=lambda o: (o.goodput / (1 + precision), 0) if o.layout.is_split else (o.goodput, 1))


class MachineNeeds(Struct):
    rate: float
    machines: int
    router_cores: float  # for requests and tokens, which routers share out
    cache_events_per_second: float  # each router gets all of them
    cache_event_cores: float
    clusters: int  # that the workers are divided into, so that routers have time for more than those events
    routers: int  # of each
    worker_pairs: int  # that try a link at the start
    handoff_pairs: int
    kv_bytes_per_second: float
    busiest_link_bytes_per_second: float
    cache_hit_shares: dict[str, float]  # of the prompts' tokens, by source


def needs_of(deployment: Deployment, choice: LayoutChoice, rate: float) -> MachineNeeds:
    """Scales the simulated layout's traffic to the chosen layout at this rate."""
    layout, prediction = choice.layout, choice.simulated.best
    assert prediction
    traffic, times = prediction.traffic, rate / len(prediction.trial.requests)
    cores = times * traffic.router_seconds + rate * layout.workers * _COMPARISON_SECONDS
    event_cores = (events := times * traffic.cache_events) * _CACHE_EVENT_SECONDS
    clusters = max(1, math.ceil(event_cores / _MOST_EVENT_LOAD), math.ceil(cores / MAX_ROUTERS / _MOST_EVENT_LOAD))
    clusters = min(clusters, *filter(None, layout.counts.values()))
    spare = _MOST_ROUTER_LOAD - min(_MOST_EVENT_LOAD, event_cores / clusters)
    context, generation = layout.counts[Role.CONTEXT], layout.counts[Role.GENERATION]
    pulled = times * sum(usage.pulled_bytes for usage in traffic.usage.values())
    return MachineNeeds(
        rate=rate,
        machines=-(-layout.workers // deployment.workers_per_machine),
        router_cores=cores,
        cache_events_per_second=events,
        cache_event_cores=event_cores,
        clusters=clusters,
        routers=min(MAX_ROUTERS, max(1, math.ceil(cores / clusters / spare))),
        worker_pairs=layout.workers * (layout.workers - 1),
        handoff_pairs=context * generation,
        kv_bytes_per_second=pulled,
        busiest_link_bytes_per_second=pulled / min(context or generation, generation),
        cache_hit_shares=traffic.hit_shares,
    )
