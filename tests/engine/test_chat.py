"""Tools and schemas on their way to the model, and calls on their way back. vLLM does not run."""

import asyncio
import json
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from keyturn.engine.chat.asking import translate
from keyturn.engine.chat.formats import FORMATS, HERMES, MARKERS
from keyturn.engine.chat.reading import Calling, CallReader
from keyturn.engine.chat.replies import Reply
from keyturn.engine.chat.template import Template
from keyturn.engine.grammars.matcher import Nursery
from keyturn.engine.grammars.patience import Patience
from keyturn.engine.grammars.spec import ARGUMENT, Allowance, Setup
from keyturn.engine.sharing.items import preamble
from keyturn.settings import EngineSettings
from tests.support.appliance import eventually
from tests.support.schemas import ENDLESS, HOSTILE

HELLO = {"role": "user", "content": "Hello"}
END, PLAIN = 256, Template()
TIDE = {"type": "object", "properties": {"m": {"type": "integer"}}, "required": ["m"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": TIDE}}]
each_format = pytest.mark.parametrize("parser", FORMATS)


def test_the_settings_name_every_format():
    assert set(EngineSettings.model_fields["tool_parser"].annotation.__args__) == {"auto", *FORMATS}


def read(form, pieces):
    reader, text, calls = CallReader(Calling(form, form.follows_text)), "", {}
    for place, piece in enumerate(pieces, 1):
        more, deltas = reader.read(piece, is_last=place == len(pieces))
        text += more
        for delta in deltas:
            call = calls.setdefault(delta["index"], [delta["function"].get("name"), ""])
            call[1] += delta["function"]["arguments"]
    return text, [tuple(call) for call in calls.values()], reader.finish_reason("stop")


tricky = st.lists(st.sampled_from([*'{}"\\<[ é', "</tool_call>", '", "arguments": '])).map("".join)
arguments = st.dictionaries(
    tricky, tricky | st.dictionaries(tricky, tricky, max_size=1), max_size=2
)


@each_format
@given(
    text=tricky,
    calls=st.lists(st.tuples(st.sampled_from(["f", "a.b"]), arguments.map(json.dumps)), max_size=3),
    size=st.integers(1, 40),
)
def test_an_answer_reads_the_same_however_it_is_cut(parser, text, calls, size):
    form = FORMATS[parser]
    calls = calls if form.between else calls[:1]
    text = text if form.follows_text or not calls else ""
    whole = text + (form.write(calls) if calls else "")
    pieces = [whole[at : at + size] for at in range(0, len(whole) + 1, size)]
    assert read(form, pieces) == (text, calls, "tool_calls" if calls else "stop")


@each_format
def test_a_call_that_is_cut_short_does_not_finish_as_one(parser):
    cut = FORMATS[parser].write([("f", '{"a": "bc"}')]).partition("bc")[0]
    assert read(FORMATS[parser], [cut]) == ("", [("f", '{"a": "')], "stop")


def test_each_choice_of_a_stream_is_read_apart():
    reply, call = Reply("m", Calling(HERMES, True)), HERMES.write([("f", "{}")])

    def delta(index, text):
        choices = [{"index": index, "delta": {"content": text}}]
        chunk = reply.shaped({"id": "1", "object": "chunk", "created": 0, "choices": choices})
        return json.loads(chunk)["choices"][0]["delta"]

    assert delta(0, call[:5]) == {} and delta(1, call[5:]) == {"content": call[5:]}
    assert delta(0, call[5:])["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


def template_that_writes(form):
    def apply(messages, tools):
        calls = [call["function"] for each in messages for call in each.get("tool_calls", [])]
        written = form.write((call["name"], json.dumps(call["arguments"])) for call in calls)
        return f"{tools} {[each['content'] for each in messages]} {written}"

    return apply


@each_format
def test_the_parser_follows_the_template_unless_it_is_named(parser):
    apply = template_that_writes(FORMATS[parser])
    assert Template.probe(apply, "auto") == Template(FORMATS[parser], knows_tools=True)
    assert Template.probe(apply, "mistral") == Template(FORMATS["mistral"], knows_tools=True)
    for ignorant in (lambda *_: "", lambda *_: 1 / 0):
        assert Template.probe(ignorant, parser) == Template(FORMATS[parser], knows_tools=False)


def test_tools_are_in_the_preamble_and_the_users_text_is_not():
    async def render(chat):
        messages = translate(chat, Template())[0]["messages"]
        return list("".join(f"{each['role']}: {each['content']}\n" for each in messages).encode())

    def shared(*system, **fields):
        chat = {"messages": [*system, HELLO], **fields}
        found = bytes(asyncio.run(preamble(chat, render)))
        assert bytes(asyncio.run(render(chat))).startswith(found) and b"Hello" not in found
        return found.decode()

    brief, listed = {"role": "developer", "content": "Be brief."}, json.dumps(TOOLS[0]["function"])
    assert shared() == "" and listed in shared(tools=TOOLS)
    assert listed in shared(brief, tools=TOOLS) and "Be brief." in shared(brief, tools=TOOLS)
    assert shared(brief, tools=TOOLS, tool_choice="none") == shared(brief)


def make_nursery(compile_seconds):
    tokenizer = Tokenizer(
        models.BPE({f"<0x{b:02X}>": b for b in range(256)}, [], byte_fallback=True)
    )
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
    tokenizer.add_special_tokens(["<|end|>"])
    setup = Setup(tokenizer.to_str(), END + 1, MARKERS, Allowance(compile_seconds))
    return closing(Nursery(lambda: setup))


@pytest.fixture(scope="module")
def nursery():
    with make_nursery(compile_seconds=0.5) as made:
        yield made


def processes(nursery):
    pid = nursery.process.pid
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def matcher_for(nursery, template=PLAIN, **fields):
    spec = translate({"messages": [HELLO], **fields}, template)[0]["vllm_xargs"][ARGUMENT]
    return closing(nursery.match(spec, {END}))


def allows(nursery, text, *template, **fields):
    with matcher_for(nursery, *template, **fields) as matcher:
        for token in [*text.encode(), END]:
            assert matcher.has_answered(30) and matcher.refusal is None
            if not matcher.mask[token // 8] >> token % 8 & 1:
                return False
            matcher.advance(token)
    return True


def following(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


@each_format
def test_the_grammar_allows_only_sound_calls(nursery, parser):
    form = FORMATS[parser]
    good = "tide", '{"m": 3}'

    def allowed(text, **fields):
        return allows(nursery, text, Template(form), tools=TOOLS, **fields)

    assert allowed(form.write([good])) and allowed("No call.")
    assert not allowed("No call.", tool_choice="required")
    assert allowed(form.write([good] * 2)) == bool(form.between)
    assert not allowed(form.write([good] * 2), parallel_tool_calls=False)
    for bad in [("wind", good[1]), ("tide", "{}"), ("tide", '{"m": "3"}')]:
        assert not allowed(form.write([bad]))


def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced(nursery):
    schema = {"type": "array", "items": {"type": "null"}, "uniqueItems": True}
    assert allows(nursery, "[null]", **following(schema))
    assert not allows(nursery, "[1]", **following(schema))
    with matcher_for(nursery, **following(schema, strict=True)) as matcher:
        assert matcher.has_answered(30) and "uniqueItems" in matcher.refusal


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_schema_ends_no_more_than_its_own_matcher(nursery, name):
    assert allows(nursery, "7", **following({"const": 7}))
    process = nursery.process
    with matcher_for(nursery, **following(HOSTILE[name])) as matcher:
        assert allows(nursery, "7", **following({"const": 7}))
        assert matcher.has_answered(30) and matcher.started
    assert nursery.process is process and process.poll() is None


def test_no_two_requests_share_a_compiled_grammar(nursery):
    """Each is compiled in a process that ends with its request."""
    assert allows(nursery, "7", **following({"const": 7}))
    eventually(lambda: not processes(nursery))
    same = following(TIDE)
    with matcher_for(nursery, **same) as one, matcher_for(nursery, **same) as other:
        assert one.has_answered(30) and other.has_answered(30) and one.mask == other.mask
        assert len(processes(nursery)) == 2
    eventually(lambda: not processes(nursery))


def test_a_grammar_stops_compiling_when_its_request_ends():
    """Or a tenant that sends and hangs up could have any number of processes."""
    slow = [{"function": {"name": f"f{i}", "parameters": ENDLESS}} for i in range(512)]
    with make_nursery(compile_seconds=20) as nursery:
        assert allows(nursery, "7", **following({"const": 7}))
        with matcher_for(nursery, tools=slow) as kept:  # the control
            for delay in 0, 0.2:
                with matcher_for(nursery, tools=slow):
                    time.sleep(delay)
            assert allows(nursery, "7", **following({"const": 7}))
            eventually(lambda: len(processes(nursery)) == 1, seconds=5)
            assert not kept.has_answered()


def test_a_nursery_that_dies_is_replaced(nursery):
    assert allows(nursery, "7", **following({"const": 7}))
    nursery.process.kill()
    nursery.process.wait()
    assert allows(nursery, "7", **following({"const": 7}))


def test_the_engine_waits_a_twentieth_of_its_time_for_a_tenants_grammars():
    now = 100.0
    patience = Patience(lambda: now)
    patience.has_waited("a", 1)
    assert not patience.will_wait_for("a") and patience.will_wait_for("b")
    now += 19
    assert not patience.will_wait_for("a")
    now += 1
    assert patience.will_wait_for("a")
