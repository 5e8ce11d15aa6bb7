"""The rules of routing, worker by worker and with no index: what `Placement` has to decide."""

from baton.router.settings import PHASES, Role


def plain_route(settings, routed, workers, now):
    """The context worker, if there is one, and the generation worker."""
    workers = [worker for worker in workers if worker not in routed.refused_by]
    tokens = len(routed.request.prompt) + routed.request.params.max_tokens
    by_role = {role: [w for w in workers if role in w.roles and tokens <= w.limits.max_seq_len] for role in PHASES}
    has_one_token = routed.request.params.max_tokens == 1
    stands_in = not by_role[Role.GENERATION] or (has_one_token and by_role[Role.CONTEXT])
    role = Role.CONTEXT if stands_in else Role.GENERATION
    if not by_role[role]:
        return None
    prefillers = [w for w in workers if Role.CONTEXT in w.roles and tokens - routed.tokens_left < w.limits.max_seq_len]
    prefillers = prefillers if role is Role.GENERATION and routed.can_be_handed_over else []

    def prefills(worker):
        return not prefillers or Role.CONTEXT in worker.roles

    def rank(role, worker):
        routing, longest = settings.routing[role], settings.max_queue_seconds
        is_late = longest is not None and worker.backlog.wait_seconds(now) > longest
        if routing.type == "round_robin":
            return is_late, worker.last_chosen
        if routing.type == "load_balancing":
            return is_late, worker.prompt_tokens if routing.use_tokens else worker.requests, worker.last_chosen
        uncached, streams = routed.uncached_on(worker), len(worker.streams)
        load = worker.prompt_tokens if routing.use_tokens else 256 * streams
        cost = load + (4 * uncached + worker.backlog.tokens if prefills(worker) else uncached / 8)
        return is_late, streams >= worker.limits.max_batch_size, cost, worker.last_chosen

    generation, most = min(by_role[role], key=lambda worker: rank(role, worker)), settings.max_local_prefill_length
    if prefills(generation) or (most and routed.uncached_on(generation) <= most):
        return None, generation
    return min(prefillers, key=lambda worker: rank(Role.CONTEXT, worker)), generation
