"""The routes that trainers call, in Baton's, vLLM's and SGLang's shapes. `Admin` keeps them behind its key."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from baton.api.admin import MAX_BODY_BYTES
from baton.api.bodies import parse_body
from baton.api.exchange import BodyReader
from baton.api.serving_actions import ServingActions
from baton.frontend.strict import StrictObject
from baton.router.scaling.members import PauseMode

Body = TypeVar("Body", bound=StrictObject)
Source = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Tags = list[Literal["weights", "kv_cache", "scheduling", "cuda_graph"]]
_SGLANG_MODES = {"retract": "keep", "in_place": "keep"}


class _Weights(StrictObject):
    model: Source
    abort: bool = False


class _WeightsFromDisk(StrictObject):
    model_path: Source
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"
    flush_cache: bool = True  # either way, no request is served from the old weights' KV


class _AdapterName(StrictObject):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_int_id: int | None = None  # vLLM's own second name for it


class _Adapter(StrictObject):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_path: Source
    load_inplace: bool = False
    pinned: Literal[False] = False


class _Pause(StrictObject):
    mode: Annotated[PauseMode, BeforeValidator(lambda mode: _SGLANG_MODES.get(str(mode), mode))] = "abort"
    wait_for_inflight_requests: bool = False  # vLLM's other way to say `wait`
    clear_cache: bool = False


class _Sleep(StrictObject):
    level: int = Field(1, ge=0, le=2)
    mode: PauseMode = "abort"


class _Tagged(StrictObject):
    tags: Tags = Field([], max_length=8)


class _Info(StrictObject):
    config_format: Literal["json"] = "json"


class _Nothing(StrictObject):
    torch_empty_cache: bool = True  # SGLang's; no answer depends on it


def training_routes(actions: ServingActions) -> list[Route]:
    routes, bodies = list[Route](), BodyReader()

    def route(path: str, kind: type[Body], *methods: str) -> Callable[[Any], Any]:
        """Registers a function of the fields in the body and the query. It returns JSON, or text."""

        def register(answer: Callable[[Body], Awaitable[Any]]) -> Any:
            async def endpoint(http: HttpRequest) -> Response:
                query = {key: http.query_params[key] for key in http.query_params if key != "model"}
                raw = (await bodies.read(http, MAX_BODY_BYTES)).strip()
                fields = parse_body(kind, raw).model_dump(exclude_unset=True) if raw else {}
                fields |= query | ({"tags": http.query_params.getlist("tags")} if "tags" in query else {})
                result = await answer(kind.checked(fields, strict=False))
                return PlainTextResponse(result) if isinstance(result, str) else JSONResponse(result)

            routes.append(Route(path, endpoint, methods=[*methods] or ["POST"]))
            return answer

        return register

    _add_weights(route, actions)
    _add_adapters(route, actions)
    _add_pauses(route, actions)
    return routes


def _add_weights(route: Any, actions: ServingActions) -> None:
    @route("/admin/weights", _Nothing, "GET")
    async def describe(_: _Nothing) -> Any:
        return actions.describe()

    @route("/admin/weights", _Weights)
    async def update(body: _Weights) -> Any:
        await actions.update_weights(body.model, body.abort)
        return actions.describe()

    @route("/update_weights_from_disk", _WeightsFromDisk)
    async def update_from_disk(body: _WeightsFromDisk) -> Any:
        await actions.update_weights(body.model_path, body.abort_all_requests)
        return {"success": True, "message": "The weights are updated.", "num_paused_requests": 0}

    @route("/reset_prefix_cache", _Nothing)
    @route("/flush_cache", _Nothing, "GET", "POST")
    async def reset(_: _Nothing) -> Any:
        await actions.connections.reset_caches()
        return {"success": True}

    @route("/reset_encoder_cache", _Nothing)
    async def reset_encoder(_: _Nothing) -> Any:
        await actions.connections.reset_caches(only_images=True)
        return {"success": True}

    @route("/server_info", _Info, "GET")
    async def server_info(_: _Info) -> Any:
        """The parts of vLLM's answer that TRL reads, such as to choose to send adapters, and not whole weights."""
        limits = actions.serving.lora_limits
        lora = limits and {"max_loras": limits.slots, "max_lora_rank": limits.max_rank}
        model = {"logprobs_mode": "raw_logprobs", "return_sampling_mask": False}
        parallel = {"data_parallel_size": 1}  # since one call reaches every worker
        return {"vllm_config": {"model_config": model, "lora_config": lora, "parallel_config": parallel}}


def _add_adapters(route: Any, actions: ServingActions) -> None:
    def in_sglang_shape() -> Any:
        loaded = {name: file.source for name, file in actions.serving.adapters.items()}
        return {"success": True, "error_message": "", "loaded_adapters": loaded}

    @route("/v1/load_lora_adapter", _Adapter)
    async def load(body: _Adapter) -> Any:
        await actions.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @route("/v1/unload_lora_adapter", _AdapterName)
    async def unload(body: _AdapterName) -> Any:
        await actions.unload_adapter(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    @route("/load_lora_adapter", _Adapter)
    async def load_for_sglang(body: _Adapter) -> Any:
        await load(body)
        return in_sglang_shape()

    @route("/unload_lora_adapter", _AdapterName)
    async def unload_for_sglang(body: _AdapterName) -> Any:
        await unload(body)
        return in_sglang_shape()


def _add_pauses(route: Any, actions: ServingActions) -> None:
    @route("/pause", _Pause)
    @route("/pause_generation", _Pause)
    async def pause(body: _Pause) -> Any:
        await actions.pause("wait" if body.wait_for_inflight_requests else body.mode)
        if body.clear_cache:
            await actions.connections.reset_caches()
        return {"status": "paused"}

    @route("/resume", _Nothing)
    @route("/continue_generation", _Nothing)
    async def resume(_: _Nothing) -> Any:
        await actions.resume()
        return {"status": "resumed"}

    @route("/is_paused", _Nothing, "GET")
    async def is_paused(_: _Nothing) -> Any:
        return {"is_paused": actions.serving.is_paused}

    @route("/sleep", _Sleep)
    async def sleep(body: _Sleep) -> Any:
        await actions.pause(body.mode, body.level)
        return {"status": "sleeping", "level": actions.serving.state.sleep_level}

    @route("/release_memory_occupation", _Tagged, "GET", "POST")
    async def release(body: _Tagged) -> Any:
        await actions.pause("wait", 2 if "weights" in body.tags or not body.tags else 1)

    @route("/wake_up", _Tagged)
    @route("/resume_memory_occupation", _Tagged, "GET", "POST")
    async def wake(body: _Tagged) -> Any:
        await actions.wake(is_whole={*body.tags} != {"weights"})
        return {"status": "sleeping" if actions.serving.is_paused else "awake", "tags": body.tags or None}

    @route("/is_sleeping", _Nothing, "GET")
    async def is_sleeping(_: _Nothing) -> Any:
        return {"is_sleeping": actions.serving.is_paused}  # as in vLLM, a pause is a sleep at level 0
