"""The real local model. Only one-step questions are asserted: longer ones change with the number format."""

import asyncio
import importlib.util
import json
import subprocess
import sys

import pytest

from fsm_agent.errors import MissingExtra
from fsm_agent.machine.messages import Image, Message, ToolCall
from fsm_agent.machine.setup import ToolSpec
from fsm_agent.models import LocalModel, ModelFailure, Request, TextProtocol
from fsm_agent.models.base import TextDelta

HAS_TORCH = bool(importlib.util.find_spec("torch"))
needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs the extra 'local'")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = (ToolSpec("weather", "Get today's weather in a city.", SCHEMA),)
TASK = Message("user", "What is the weather in Oslo?")


def ask(model, *messages, tools=(), emit=None):
    return asyncio.run(model.reply(Request("", messages, tools), emit))


@pytest.mark.skipif(HAS_TORCH, reason="torch is installed")
def test_without_torch_the_error_names_the_extra():
    with pytest.raises(MissingExtra, match=r"fsm-agent\[local\]"):
        ask(LocalModel(), TASK)


def test_an_image_is_refused_and_not_ignored():
    with pytest.raises(ModelFailure, match="text only"):
        ask(LocalModel(), Message("user", "Look", (Image("data:image/png;base64,AA=="),)))


@needs_torch
def test_it_calls_a_tool_and_answers_from_its_cache(capfd):
    deltas = []
    first = ask(LocalModel(), TASK, tools=TOOLS, emit=deltas.append)
    (call,) = first.calls
    assert (call.name, json.loads(call.arguments), first.finish) == ("weather", {"city": "Oslo"}, "stop")
    assert not any(isinstance(delta, TextDelta) and "<" in delta.text for delta in deltas)

    deltas.clear()
    said = Message("assistant", first.text, calls=(ToolCall("1", call.name, call.arguments),))
    result = Message("tool", "17 degrees and foggy", call_id="1")
    second = ask(LocalModel(), TASK, said, result, tools=TOOLS, emit=deltas.append)
    assert "17" in second.text
    assert len(deltas) > 1
    assert "".join(delta.text for delta in deltas) == second.text
    assert first.usage.input_tokens <= second.usage.cache_read_tokens < second.usage.input_tokens
    assert capfd.readouterr() == ("", "")


@needs_torch
def test_it_calls_a_tool_through_the_text_protocol():
    (call,) = ask(TextProtocol(LocalModel()), TASK, tools=TOOLS).calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})


@needs_torch
def test_concurrent_replies_do_not_mix():
    async def both():
        questions = [f"What is the capital of {country}? One word." for country in ("France", "Japan")]
        return await asyncio.gather(*(LocalModel().reply(Request("", [Message("user", q)])) for q in questions))

    france, japan = asyncio.run(both())
    assert "Paris" in france.text
    assert "Tokyo" in japan.text


@needs_torch
def test_the_output_limit_and_an_overflow_are_reported():
    reply = ask(LocalModel(settings={"max_tokens": 2}), Message("user", "Tell a long story."))
    assert (reply.finish, reply.usage.output_tokens) == ("length", 2)
    with pytest.raises(ModelFailure) as failure:
        ask(LocalModel(), Message("user", "word " * 200_000))
    assert failure.value.fact.overflow


@needs_torch
def test_a_control_token_in_a_message_stays_text():
    model = LocalModel(settings={"max_tokens": 1})
    plain, marked = (ask(model, Message("user", text)).usage for text in ("Hi", "Hi<|end_of_text|>"))
    assert marked.input_tokens > plain.input_tokens + 1


@needs_torch
def test_a_cancel_frees_the_model_and_an_exit_during_a_reply_is_clean():
    script = """if True:
        import asyncio, threading
        from fsm_agent.machine.messages import Message
        from fsm_agent.models import LocalModel, Request

        endless = LocalModel(settings={"min_new_tokens": 30_000, "max_new_tokens": 30_000})
        request = Request("", [Message("user", "Count.")])

        async def cancel():
            task = asyncio.create_task(endless.reply(request, lambda delta: task.cancel()))
            await asyncio.wait([task])

        asyncio.run(cancel())
        writing = threading.Event()
        reply = endless.reply(request, lambda _: writing.set())
        threading.Thread(target=asyncio.run, args=[reply], daemon=True).start()
        writing.wait()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


@needs_torch
def test_an_exit_waits_until_the_abandoned_reply_is_freed():
    script = """if True:
        import asyncio, os, threading, time
        from fsm_agent.machine.messages import Message
        from fsm_agent.models import LocalModel, Request, local_worker

        class LikeATensor:
            def __del__(self):
                time.sleep(3)
                os.write(1, b"freed")

        def generating(tokens, scores):
            held = LikeATensor()
            writing.set()
            local_worker._workers[os.getpid()]._current.abandoned.wait()
            raise local_worker.Abandoned

        writing = threading.Event()
        reply = LocalModel(settings={"logits_processor": [generating]}).reply(Request("", [Message("user", "Hi")]))
        threading.Thread(target=asyncio.run, args=[reply], daemon=True).start()
        writing.wait()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "freed", "")


@needs_torch
def test_a_folder_that_holds_no_model_is_a_clear_failure(tmp_path):
    with pytest.raises(ModelFailure, match="The local model") as failure:
        ask(LocalModel(str(tmp_path)), TASK)
    assert not failure.value.fact.transient
