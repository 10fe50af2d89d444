"""One caller's grammar holds up no other caller, and the grammars that are kept have a bound."""

import asyncio
import threading

import pytest

from specserve import InvalidRequest, Reply
from specserve.runtime.engine.jobs import Aside
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.text.generator import TextGenerator
from specserve.runtime.text.grammars import compiler, matcher, service
from support.answers import HI, dictated, options_of, reply_of
from support.checkpoints import END
from support.scripted import ScriptedRunner, Stack


@pytest.fixture(scope="module")
def generator(family):
    made = dictated(family("qwen"))
    yield made
    made.close()


@pytest.fixture
def talker(family):
    def rule(context):
        return [(token * 31 + len(context) * 17) % 101 for token in range(264)]

    stack = Stack(ScriptedRunner(rule, 264, 256), ScriptedRunner(rule, 264, 256))
    made = TextGenerator(family("qwen"), stack.source, 256, [END], vocab_size=264)
    yield made
    made.close()


@pytest.fixture
def compiled(monkeypatch):
    larks, compile_one = [], compiler.Compiler.compile
    monkeypatch.setattr(compiler.Compiler, "compile", lambda self, lark: larks.append(lark) or compile_one(self, lark))
    return larks


class Gate:
    """Holds a method up on its thread until the test lets it go."""

    def __init__(self, monkeypatch, kind, name):
        self.reached, self.opened, method = threading.Event(), threading.Event(), getattr(kind, name)

        def held(*given):
            self.reached.set()
            assert self.opened.wait(30)
            return method(*given)

        monkeypatch.setattr(kind, name, held)

    async def wait(self):
        assert await asyncio.to_thread(self.reached.wait, 30)


async def reply(generator, **options):
    return Reply.from_chunks([chunk async for chunk in generator.generate(HI, options_of(options))])


def test_plain_requests_and_known_grammars_pass_a_slow_trial(generator, monkeypatch):
    reply_of(generator, regex="known")
    gate = Gate(monkeypatch, compiler._Trial, "fault")

    async def run():
        slow = [asyncio.create_task(reply(generator, regex=f"new{number}")) for number in range(40)]
        await gate.wait()
        await asyncio.gather(reply(generator), reply(generator, regex="known"))
        assert not any(each.done() for each in slow)
        gate.opened.set()
        await asyncio.gather(*slow)

    asyncio.run(run())


@pytest.mark.parametrize("ending", ["answer", "cancel", "error"])
def test_others_are_served_while_a_slow_mask_is_made(talker, monkeypatch, ending):
    options = {"regex": "[a-z]{3}forced[a-z]{3}"}
    expected = reply_of(talker, **options).text
    monkeypatch.setattr(matcher, "_COSTLY_MASK_SECONDS", -1)
    gate = Gate(monkeypatch, compiler.CompiledGrammar, "own_matcher")

    async def run():
        slow = asyncio.create_task(reply(talker, **options))
        await gate.wait()
        assert len((await reply(talker, max_tokens=3, end_id=-1)).token_ids) == 3
        if ending == "cancel":
            slow.cancel()
        elif ending == "error":
            monkeypatch.setattr(matcher, "_MAX_ROUND_SECONDS", -1)
        gate.opened.set()
        (outcome,) = await asyncio.gather(slow, return_exceptions=True)
        await talker.source._stepping
        return outcome

    outcome = asyncio.run(run())
    if ending == "answer":
        assert outcome.text == expected
    else:
        assert isinstance(outcome, InvalidRequest if ending == "error" else asyncio.CancelledError)
    assert talker.source._loop._planner.running == 0


def test_the_first_function_at_fault_is_found_in_a_few_tries(generator, compiled):
    tools = [{"name": f"f{n}", "parameters": {"not": {}} if n in (21, 30) else {"title": str(n)}} for n in range(32)]
    with pytest.raises(InvalidRequest, match="tools has f21, whose schema cannot be used"):
        reply_of(generator, tools=tools, tool_choice="required")
    assert len(compiled) <= 7


def test_tools_that_are_too_costly_are_tried_once(generator, compiled, monkeypatch):
    monkeypatch.setattr(compiler._Trial, "fault", lambda *_: "it is slow")
    with pytest.raises(InvalidRequest, match="tools, as a whole, is too costly"):
        reply_of(generator, tools=[{"name": "slow"}, {"name": "slower"}], tool_choice="required")
    assert len(compiled) == 1


def test_the_grammars_that_are_kept_are_bounded_by_their_size(generator, monkeypatch):
    monkeypatch.setattr(service, "_CACHED_CHARACTERS", 3000)
    monkeypatch.setattr(generator.source, "finish_reason", "length")  # Its answer is empty, which is not JSON.
    for number in range(5):
        reply_of(generator, "Hi", json_schema={"title": str(number) * 1000})
    assert len(generator.grammars._cache) == 2


def test_a_line_is_searched_once_for_refused_attributes():
    assert len(compiler._ATTRIBUTES.findall("%lark{a[" * 1000)) == 1


def test_a_request_that_steps_aside_keeps_its_place_even_without_an_event_loop():
    events = []

    async def request(name):
        await Aside(lambda: events.append((name, threading.current_thread() is threading.main_thread())))
        events.append(name)

    Scheduler(max_running=1).complete(request("a"), request("b"))
    assert events == [("a", False), "a", ("b", False), "b"]
