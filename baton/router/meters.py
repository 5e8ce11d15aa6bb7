"""The lifecycle's latency histograms, and the listener that it tells of failovers and ends. No I/O, no clock."""

from baton.protocol.histogram import Histogram
from baton.protocol.request import Token
from baton.router.state import RoutedRequest


class Meters:
    def __init__(self) -> None:
        self.first_tokens = Histogram()
        self.token_gaps = Histogram()

    def on_token(self, routed: RoutedRequest, token: Token, now: float) -> None:
        timeline = routed.timeline
        if (before := timeline.token_times.get(token.choice)) is not None:
            self.token_gaps.add(now - before)
        elif timeline.first_token_at is None:
            timeline.first_token_at = now
            self.first_tokens.add(now - timeline.origin.arrived)
        if not routed.request.params.beam_width:  # a beam search's tokens all come at its end
            timeline.token_times[token.choice] = now
        timeline.last_token_at = now
        timeline.output_tokens += 1


class LifecycleListener:
    """Hooks for observers. They run in the middle of a decision, so they must not call the lifecycle."""

    def on_failover(self, routed: RoutedRequest, worker_name: str) -> None:
        pass

    def on_end(self, routed: RoutedRequest, now: float) -> None:
        pass

    def close(self) -> None:
        pass
