"""Agent frameworks on their default settings, with a real model that was trained for tools."""

import asyncio
import json

import pydantic
import pytest

from baton.models.locate import locate_model
from tests.support.servers import AS_SHIPPED, Server

pytestmark = pytest.mark.slow
GRANITE, KEY = "ibm-granite/granite-3.1-1b-a400m-instruct", "a-key"
QUESTION, FACT = "What is the weather in Paris?", "Ada Lovelace was born in 1815. Give her name and year of birth."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DESCRIPTION = "Get the current weather in a city"


class Person(pydantic.BaseModel):
    name: str
    year_of_birth: int


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The frameworks send no seed or temperature, so the model's own defaults are made greedy."""
    folder = tmp_path_factory.mktemp("granite")
    (model := folder / "model").mkdir()
    for file in locate_model(GRANITE).iterdir():
        if file.name != "generation_config.json":
            (model / file.name).symlink_to(file)
    (model / "generation_config.json").write_text('{"do_sample": false}')
    with Server.cluster(
        folder, model, served_model_name="granite", api_key=KEY, max_seq_len=2048, **AS_SHIPPED
    ) as server:
        yield server.ready(KEY)


@pytest.fixture
def asked(server, monkeypatch):
    """Points every client at the server. Returns the cities that `get_weather` is asked about, and that function."""
    settings = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    settings |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    for name, value in settings.items():  # the last, since that SDK would upload its traces to OpenAI
        monkeypatch.setenv(name, value)
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city"""
        cities.append(city)
        return f"{len(city) + 12} C, rain"

    return cities, get_weather


def test_openai(asked):
    import openai

    (cities, get_weather), responses = asked, openai.OpenAI().responses
    tools = [{"type": "function", "name": "get_weather", "description": DESCRIPTION, "parameters": CITY}]
    previous, answers = {}, []
    for given in QUESTION, "And in Oslo?", "Compare the weather in Rome and in Lisbon.":
        while given:
            with responses.stream(model="granite", input=given, tools=tools, **previous) as stream:
                response = stream.get_final_response()
            previous, calls = (
                {"previous_response_id": response.id},
                [i for i in response.output if i.type == "function_call"],
            )
            given = [
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": get_weather(**json.loads(call.arguments)),
                }
                for call in calls
            ]
        answers.append(response.output_text)
    assert cities == ["Paris", "Oslo", "Rome", "Lisbon"] and "17" in answers[0] and "18" in answers[2]
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert responses.parse(model="granite", input=FACT, text_format=Person).output_parsed.year_of_birth == 1815


def test_anthropic(asked):
    import anthropic

    (cities, get_weather), client = asked, anthropic.Anthropic()
    ask = {"model": "granite", "max_tokens": 4096}
    tools, question = [anthropic.beta_tool(get_weather)], [{"role": "user", "content": QUESTION}]
    runner = client.beta.messages.tool_runner(**ask, tools=tools, messages=question, stream=True)
    calling, answer = (stream.get_final_message() for stream in runner)
    assert (cities, calling.stop_reason) == (["Paris"], "tool_use") and "17" in answer.content[0].text
    parsed = client.messages.parse(**ask, messages=[{"role": "user", "content": FACT}], output_format=Person)
    assert parsed.parsed_output.year_of_birth == 1815


def test_openai_agents(asked):
    import agents

    cities, get_weather = asked

    async def run():
        agent = agents.Agent(name="Forecaster", model="granite", tools=[agents.function_tool(get_weather)])
        result = agents.Runner.run_streamed(agent, QUESTION)
        kinds = [event.item.type async for event in result.stream_events() if event.type == "run_item_stream_event"]
        assert kinds == ["tool_call_item", "tool_call_output_item", "message_output_item"]
        assert cities == ["Paris"] and "17" in result.final_output
        reader = agents.Agent(name="Reader", model="granite", output_type=Person)
        assert (await agents.Runner.run(reader, FACT)).final_output.year_of_birth == 1815
        reported = await agents.Runner.run(agent.clone(output_type=Weather), QUESTION)
        assert reported.final_output.degrees == 17 and cities == ["Paris"] * 2

    asyncio.run(run())


@pytest.mark.parametrize("model", ["openai:granite", "anthropic:granite", "openai-chat:granite"])
def test_pydantic_ai(asked, model):
    import pydantic_ai

    cities, get_weather = asked

    async def run():
        async with pydantic_ai.Agent(model, tools=[get_weather]).run_stream(QUESTION) as result:
            assert "17" in await result.get_output() and cities == ["Paris"]
        assert (await pydantic_ai.Agent(model, output_type=Person).run(FACT)).output.year_of_birth == 1815

    asyncio.run(run())
