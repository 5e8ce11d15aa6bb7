"""OpenAI's list of models, which holds the one model that is served."""

import time

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.frontend.input_processor import InputProcessor


def model_routes(input_processor: InputProcessor) -> list[Route]:
    card = {"id": input_processor.model_name, "object": "model", "created": int(time.time()), "owned_by": "baton"}

    async def models(http: HttpRequest) -> Response:
        input_processor.check_model(asked := http.path_params.get("name"))
        return JSONResponse(card if asked else {"object": "list", "data": [card]})

    return [Route("/v1/models", models), Route("/v1/models/{name:path}", models)]
