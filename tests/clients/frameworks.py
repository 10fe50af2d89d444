"""Three agent frameworks at their default settings. Each should get a typed object and complete a tool round trip.

It runs in the clients' own environment, and finds the server through OPENAI_BASE_URL. Its arguments are the model's
name and the number of tries.
"""

import asyncio
import sys
from importlib.metadata import version

import agents
import pydantic_ai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MODEL, TRIES = sys.argv[1], int(sys.argv[2])
EXTRACT = "Oslo is the capital of Norway. Give the city and its country."
ASK = "What is the weather in Oslo? Use the weather tool."

asked = []


class Place(BaseModel):
    city: str
    country: str


def weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return f"It is raining in {city}."


async def last(items):
    return [item async for item in items][-1]


async def langchain(stream, typed, tools, **settings):
    model = ChatOpenAI(model=MODEL, **settings)
    if typed:
        model = model.with_structured_output(Place)
        return await (last(model.astream(EXTRACT)) if stream else model.ainvoke(EXTRACT))
    function, messages = tool(weather), [HumanMessage(ASK)]
    model = model.bind_tools([function])
    for _ in range(5):
        pieces = [piece async for piece in model.astream(messages)] if stream else [await model.ainvoke(messages)]
        answer = sum(pieces[1:], pieces[0])
        if not answer.tool_calls:
            return str(answer.text)
        messages += [answer, *map(function.invoke, answer.tool_calls)]
    raise RuntimeError("The model went on calling the tool.")


async def pydantic(stream, typed, tools, provider="openai"):
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=Place if typed else str, tools=[weather] * tools)
    if not stream:
        return (await agent.run(ASK if tools else EXTRACT)).output
    async with agent.run_stream(ASK if tools else EXTRACT) as result:
        return await result.get_output()


async def agents_sdk(stream, typed, tools):
    functions = [agents.function_tool(weather)] * tools
    agent = agents.Agent("Assistant", model=MODEL, output_type=Place if typed else None, tools=functions)
    if not stream:
        return (await agents.Runner.run(agent, ASK if tools else EXTRACT)).final_output
    result = agents.Runner.run_streamed(agent, ASK if tools else EXTRACT)
    await last(result.stream_events())
    return result.final_output


CLIENTS = {
    "LangChain": (langchain, {}),
    "LangChain, Responses API": (langchain, {"use_responses_api": True}),
    "Pydantic AI": (pydantic, {}),
    "Pydantic AI, chat completions": (pydantic, {"provider": "openai-chat"}),
    "Agents SDK": (agents_sdk, {}),
}
CASES = {"typed object": (True, False), "tool round trip": (False, True), "both at once": (True, True)}


async def fault_of(run, stream, typed, tools, **settings):
    asked.clear()
    try:
        output = await run(stream, typed, tools, **settings)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if tools and not asked:
        return f"The tool was not called: {output!r}"
    return None if output and isinstance(output, Place if typed else str) else f"The output is {output!r}"


async def main():
    print(", ".join(f"{name} {version(name)}" for name in ("langchain-openai", "pydantic-ai-slim", "openai-agents")))
    failures = 0
    for client, (run, settings) in CLIENTS.items():
        for case, (typed, tools) in CASES.items():
            # LangChain's two helpers do not combine. Pydantic AI makes the output a second tool, and a scripted
            # model cannot tell when it is time for that one.
            if typed and tools and (run is langchain or (run is pydantic and MODEL == "forecaster")):
                continue
            for stream in (False, True):
                faults = [
                    fault for _ in range(TRIES) if (fault := await fault_of(run, stream, typed, tools, **settings))
                ]
                print(f"{TRIES - len(faults)}/{TRIES}  {client}: {case}{', streamed' * stream}", flush=True)
                print("".join(f"       {fault[:300]!r}\n" for fault in faults), end="")
                failures += len(faults)
    return bool(failures)


sys.exit(asyncio.run(main()))
