"""What the lifecycle measures of every token, and whom it tells of a request's fate. No I/O, no clock."""

from typing import TYPE_CHECKING

from baton.protocol.histogram import Histogram
from baton.protocol.request import Token

if TYPE_CHECKING:
    from baton.router.routed_request import RoutedRequest


class Meters:
    def __init__(self) -> None:
        self.first_tokens = Histogram()
        self.token_gaps = Histogram()

    def on_token(self, routed: "RoutedRequest", token: Token, now: float) -> None:
        timeline = routed.timeline
        if (before := timeline.token_times.get(token.choice)) is not None:
            self.token_gaps.add(now - before)
        elif timeline.first_token_at is None:
            timeline.first_token_at = now
            self.first_tokens.add(now - timeline.origin.arrived)
        if not routed.request.params.beam_width:  # whose tokens all come at its end
            timeline.token_times[token.choice] = now
        timeline.last_token_at = now
        timeline.output_tokens += 1


class LifecycleListener:
    """It is called in the middle of a decision, so it must not call the lifecycle."""

    def on_failover(self, routed: "RoutedRequest", worker_name: str) -> None:
        pass

    def on_end(self, routed: "RoutedRequest", now: float) -> None:
        pass

    def close(self) -> None:
        pass
