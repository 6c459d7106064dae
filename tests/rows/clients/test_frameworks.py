"""Four real clients, with their default settings, finish a tool loop and a structured answer.

Each runs against a scripted model that thinks and writes calls in tags, and against SmolLM3-3B.
"""

import asyncio
import re
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal
from unittest import mock

import agents
import anthropic
import openai
import pydantic
import pytest
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI

from tests.server import agent
from tests.server.servers import KEY, NAME, in_a_process

QUESTION = "Use the weather tool for the city Oslo and 2 days. Then tell me if it is raining."
ASKED = [{"role": "user", "content": QUESTION}]
JUDGE = "Rain is falling in Oslo. Answer in JSON: what is the sky doing?"


class Sky(pydantic.BaseModel):
    sky: Literal["raining", "sunny"]


@pytest.fixture(scope="module", params=["scripted", "SmolLM3-3B"])
def served(request, tmp_path_factory):
    if request.param == "scripted":
        server = agent.serving_an_agent(tmp_path_factory.mktemp("agent"), seed=0)
    else:
        unthinking = "--chat-template-kwargs", '{"enable_thinking": false}'
        server = in_a_process(
            "HuggingFaceTB/SmolLM3-3B", "--quantization", "int8", "--seed", 0, *unthinking
        )
    with server as served, pytest.MonkeyPatch.context() as patch:
        served.is_real = request.param != "scripted"
        patch.setenv("OPENAI_BASE_URL", f"{served.url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", served.url)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            patch.setenv(name, KEY)
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield served


def without_thoughts(served):
    """No client asks for a limit, and random weights would never end a thought."""
    options = replace(served.service.options, reasoning=False)
    return mock.patch.object(served.service, "options", options)


def with_openai(weather):
    client, messages = openai.OpenAI(), list(ASKED)
    model = pydantic.create_model(
        "weather", __doc__=weather.__doc__, city=(str, ...), days=(int, ...)
    )
    options = {"model": NAME, "tools": [openai.pydantic_function_tool(model)]}
    while (
        message := client.chat.completions.parse(messages=messages, **options).choices[0].message
    ).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**call.function.parsed_arguments.model_dump())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    yield message.content
    asked = [{"role": "user", "content": JUDGE}]
    yield (
        client.chat.completions.parse(model=NAME, messages=asked, response_format=Sky)
        .choices[0]
        .message.parsed
    )


def with_anthropic(weather):
    client, options = anthropic.Anthropic(), {"model": NAME, "max_tokens": 500}
    runner = client.beta.messages.tool_runner(
        messages=ASKED, tools=[anthropic.beta_tool(weather)], **options
    )
    yield runner.until_done().content[-1].text
    asked = [{"role": "user", "content": JUDGE}]
    yield client.messages.parse(messages=asked, output_format=Sky, **options).parsed_output


def with_the_agents_sdk(weather):
    async def streamed(asking):
        result = agents.Runner.run_streamed(asking, QUESTION, run_config=config())
        async for _ in result.stream_events():
            pass
        return result.final_output

    def config():
        return agents.RunConfig(
            model_provider=agents.OpenAIProvider(openai_client=openai.AsyncOpenAI()),
            tracing_disabled=True,
        )

    yield asyncio.run(
        streamed(agents.Agent("Asker", model=NAME, tools=[agents.function_tool(weather)]))
    )
    judge = agents.Agent("Judge", model=NAME, output_type=Sky)
    yield asyncio.run(agents.Runner.run(judge, JUDGE, run_config=config())).final_output


def with_langchain(weather):
    model, tool, messages = ChatOpenAI(model=NAME), langchain_tool(weather), list(ASKED)
    while (message := model.bind_tools([tool]).invoke(messages)).tool_calls:
        messages += [message, *map(tool.invoke, message.tool_calls)]
    yield message.content
    yield model.with_structured_output(Sky).invoke(JUDGE)
    yield model.with_structured_output(Sky, method="function_calling").invoke(JUDGE)


@pytest.mark.parametrize(
    "client", [with_openai, with_anthropic, with_the_agents_sdk, with_langchain]
)
def test_a_tool_loop_and_a_structured_answer(served, client):
    calls = []

    def weather(city: str, days: int) -> str:
        """Get the weather forecast for a city."""
        calls.append({"city": city, "days": days})
        assert len(calls) < 5
        return agent.RESULT

    answers = client(weather)
    with nullcontext() if served.is_real else agent.in_a_tool_loop():
        print(f"\n{client.__name__}: {(text := next(answers))!r}")
    assert calls in ([agent.ARGUMENTS], [agent.ARGUMENTS] * 2)  # SmolLM3 often writes it twice.
    assert served.is_real or len(calls) == 1
    assert re.search("rain", text, re.IGNORECASE)
    with nullcontext() if served.is_real else without_thoughts(served):
        structured = list(answers)
    assert {type(one) for one in structured} == {Sky}
    assert not served.is_real or {one.sky for one in structured} == {"raining"}
