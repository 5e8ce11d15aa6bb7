"""A wire format that is unlike OpenAI's in its body, events and errors. Importing it registers nothing."""

import json

from baton.api.adapter import ModelAdapter, ModelBody
from baton.frontend.output_processor import OutputEvent
from baton.frontend.parameters import Parameters


class PlainBody(ModelBody):
    say: str
    heat: float = 1.0
    live: bool = False


class PlainAdapter(ModelAdapter):
    body_type, product = PlainBody, "text"

    @staticmethod
    def error_json(error):
        return {"trouble": str(error)}

    def begin(self, body, input_processor, limits):
        self.streams = body.live
        return [input_processor.begin(body.say, Parameters.checked({"temperature": body.heat}), limits)]

    def write_whole(self, arrived):
        (whole,) = OutputEvent.join([event for _, event in arrived], 1)
        return json.dumps({"said": whole.text, "read": self.prompt_tokens, "end": whole.finish_reason}).encode()

    def write_events(self, arrived):
        return "".join(f"event: text\ndata: {event.text}\n\n" for _, event in arrived).encode()

    def write_end(self, error):
        return f"event: trouble\ndata: {error}\n\n".encode() if error else b"event: over\n\n"
