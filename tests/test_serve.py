"""`smalti serve`, as its clients see it. What the model computes is tested in test_llm.py."""

import concurrent.futures
import http.client
import json
import math
import pathlib
import random
import signal
import socket
import sys

import openai
import pytest

from served import BOS, CONFIG, EOS, Server, llama_weights, wait_until, write_llama, write_safetensors

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who’s there? 😀"}]  # noqa: RUF001
ENDLESS = {"ignore_eos": True}
# OpenAI's client calls its own completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Room for an answer that outlasts any test.
    return write_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=1 << 16)


def start(model, *flags, **variables):
    """The servers differ only in what needs no other kernels."""
    return Server(model, "--deterministic", "--max-batch", 4, "--step-tokens", 32, *flags, **variables)


@pytest.fixture(scope="module")
def server(model):
    with start(model, "--max-length", 512, "--max-body-bytes", 4 << 20, SMALTI_API_KEY="secret") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def cramped(model):
    """Its cache has 8 pages of 16 tokens."""
    with start(model, "--max-length", 512, "--cache-tokens", 128, "--read-seconds", 2) as server:
        yield server


def complete(client, prompt="Once upon a time", extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 40} | fields
    return client.completions.create(model="model", prompt=prompt, extra_body=ENDLESS | (extra or {}), **fields)


def chat(client, messages=CHAT, extra=None, **fields):
    fields = {"temperature": 0, "max_completion_tokens": 40} | fields
    extra = ENDLESS | (extra or {})
    return client.chat.completions.create(model="model", messages=messages, extra_body=extra, **fields)


def tokens_of(server, prompt, **fields):
    return server.complete(prompt, **ENDLESS, **fields)["choices"][0]["token_ids"]


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def fault(response, status):
    assert (response.status, response.headers["content-type"]) == (status, "application/json"), response.text
    error = json.loads(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def at_once(work, items, threads):
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def test_a_completion(client):
    reply = complete(client, extra={"return_token_ids": True})
    (choice,) = reply.choices
    assert (reply.object, reply.model, choice.index, choice.finish_reason) == ("text_completion", "model", 0, "length")
    assert choice.prompt_token_ids[:5] == [BOS, *b"Once"]
    usage, prompt_tokens = reply.usage, len(choice.prompt_token_ids)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt_tokens, 40, prompt_tokens + 40)
    assert complete(client, choice.prompt_token_ids).choices[0].text == choice.text != ""
    assert complete(client, max_tokens=openai.omit).usage.completion_tokens == 16


def test_each_of_several_prompts_is_answered_as_alone(client):
    for prompts in (["one", "two words"], [[1, 2, 3], [4]]):
        alone = [complete(client, prompt) for prompt in prompts]
        together = complete(client, prompts, n=2)
        expected = [reply.choices[0].text for reply in alone for _ in range(2)]
        assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(expected))
        assert together.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
        assert together.usage.completion_tokens == 160


def test_a_chat_is_its_template_with_one_bos(client):
    reply = chat(client, extra={"return_token_ids": True})
    text = f"<|system|>Be brief.</s><|user|>{CHAT[1]['content']}</s><|assistant|>"
    (plain,) = complete(client, text, extra={"return_token_ids": True}).choices
    assert reply.prompt_token_ids == plain.prompt_token_ids and reply.prompt_token_ids.count(BOS) == 1
    message = reply.choices[0].message
    assert (reply.object, message.role, message.content) == ("chat.completion", "assistant", plain.text)

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    again = chat(client, [{"role": "developer", "content": parts}, message.model_dump()], tools=[], user="me")
    assert again.choices == chat(client, [{"role": "system", "content": "a\nb"}, message]).choices


def test_a_stream_adds_up_to_the_whole(client):
    drawn = {"temperature": 1, "seed": 5, "n": 2}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    for ask, text in [(complete, lambda choice: choice.text), (chat, content)]:
        whole, (*chunks, last) = ask(client, **drawn), ask(client, **drawn, **streamed)
        for choice in whole.choices:
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            assert "".join(map(text, own)) == text(choice)
            assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]
        assert (last.choices, last.usage.completion_tokens) == ([], 80)
        assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert chunks[0].choices[0].delta.role == "assistant"


def content(choice):
    return (choice.delta if hasattr(choice, "delta") else choice.message).content


def test_characters_are_never_split(client):
    """The answer is made of the bytes of é, in any order."""
    drawn = {"temperature": 1, "seed": 1, "logit_bias": {0xC3: 100, 0xA9: 100}, "frequency_penalty": 1}
    chunks = list(complete(client, stream=True, extra={"return_token_ids": True}, **drawn))
    spelt = bytes(token for chunk in chunks for token in chunk.choices[0].token_ids)
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text == spelt.decode(errors="replace") and "é" in text


def test_a_stop_string_across_tokens(client):
    drawn = {"temperature": 1, "seed": 2, "logit_bias": dict.fromkeys(b"abcdefgh", 100)}
    text = complete(client, **drawn).choices[0].text
    stop = text[20:24]
    reply = complete(client, stop=["never", stop], **drawn)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert reply.usage.completion_tokens == text.index(stop) + 4
    chunks = [chunk.choices[0] for chunk in complete(client, stop=stop, stream=True, **drawn)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (reply.choices[0].text, "stop")
    # What was held back comes out when the answer ends.
    assert (
        "".join(chunk.choices[0].text for chunk in complete(client, stop=text[-3:] + "!", stream=True, **drawn)) == text
    )


def test_end_tokens(server):
    def ending(**fields):
        (choice,) = server.complete("a", max_tokens=3, **fields)["choices"]
        return choice["text"], choice["token_ids"], choice["finish_reason"]

    assert ending(logit_bias={EOS: 100}) == ("", [EOS], "stop")
    assert ending(logit_bias={EOS: 100}, **ENDLESS) == ("", [EOS] * 3, "length")
    assert ending(logit_bias={EOS: 100}, skip_special_tokens=False, **ENDLESS)[0] == "</s>" * 3
    assert ending(logit_bias={65: 100}, stop_token_ids=[65]) == ("", [65], "stop")
    assert ending(logit_bias={319: 100}) == ("", [319] * 3, "length")


def test_seeds_and_sampling(server):
    def draws(**fields):
        choices = server.complete("a", **{"temperature": 1, "max_tokens": 24} | ENDLESS | fields)["choices"]
        return [tuple(choice["token_ids"]) for choice in choices]

    three = draws(seed=-7, n=3)
    assert len(set(three)) == 3 and draws(seed=-7, n=3) == three and draws(seed=-7) == three[:1]
    assert draws() != draws()
    unseeded = server.complete(["a"] * 3, temperature=1, max_tokens=24, **ENDLESS)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in unseeded}) == 3
    greedy = draws(temperature=0)
    assert draws(top_k=1) == draws(top_p=1e-6) == draws(top_p=0) == draws(min_p=1) == greedy
    for name, reward in {"presence_penalty": -2, "frequency_penalty": -2, "repetition_penalty": 0.1}.items():
        assert len(set(draws(temperature=0, **{name: reward})[0])) < len(set(greedy[0])), name


def test_an_echoed_prompt_scores_as_it_did_when_it_was_written(client):
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    (written,) = complete(client, "Once", logprobs=3, extra=as_ids).choices
    assert written.logprobs.tokens == [f"token_id:{token}" for token in written.token_ids]
    assert [max(top.values()) for top in written.logprobs.top_logprobs] == written.logprobs.token_logprobs
    assert {len(top) for top in written.logprobs.top_logprobs} == {3}

    reply = complete(client, written.prompt_token_ids + written.token_ids, echo=True, logprobs=0, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0], reply.usage.completion_tokens) == (None, None, 0)
    assert scores.token_logprobs[-40:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-4)

    (echoed,) = complete(client, "é the—", echo=True, logprobs=0, max_tokens=2, logit_bias={65: 100}).choices
    assert echoed.text == "é the—AA"
    assert echoed.logprobs.tokens == ["<s>", "é", " the", r"bytes:\xe2\x80", r"bytes:\x94", "A", "A"]
    assert echoed.logprobs.text_offset == [0, 0, 1, 5, 5, 6, 7]


def test_scores_in_a_chat(client):
    asked = {"logprobs": True, "top_logprobs": 20, "logit_bias": dict.fromkeys(range(118, 138), 100)}
    (choice,) = chat(client, **asked).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    for entry in entries:
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert sum(math.exp(top.logprob) for top in entry.top_logprobs) == pytest.approx(1, abs=1e-3)
    chunks = [chunk.choices[0].logprobs for chunk in chat(client, stream=True, **asked)]
    assert [entry for scores in chunks if scores for entry in scores.content] == entries


def test_usage_counts_cached_tokens(client):
    prompt = list(range(100, 150))
    first, second = (complete(client, prompt, max_tokens=1).usage.prompt_tokens_details for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 48)


def test_models_health_and_metrics(server, client):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len) == ("model", 512) and client.models.retrieve("model") == listed
    assert server.ask("/health", headers={}).status == 200
    server.wait_until_idle()
    before = server.metrics()
    tokens_of(server, [9, 8, 7], max_tokens=5)
    server.wait_until_idle()
    after = server.metrics()
    expected = {
        "prompt_tokens_total": 3,
        "generated_tokens_total": 5,
        'responses_total{status="200"}': 1,
        "time_to_first_token_seconds_count": 1,
        'time_between_tokens_seconds_bucket{le="+Inf"}': 4,
    }
    assert {name: after[name] - before[name] for name in expected} == expected


def test_the_key(server, client):
    with pytest.raises(openai.AuthenticationError):
        complete(client.with_options(api_key="secres"))
    for headers in ({}, {"Authorization": "Bearer secret2"}, {"Authorization": "Bearer "}, {"Authorization": "secret"}):
        for path in ("/v1/models", "/metrics", "/nowhere"):
            assert fault(server.ask(path, headers=headers), 401)["code"] == "invalid_api_key"


def test_what_does_not_exist(server, client):
    with pytest.raises(openai.NotFoundError, match="this server has `model`"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.NotFoundError, match="owner/name"):
        client.models.retrieve("owner/name")
    assert "/v1/embeddings" in fault(server.ask("/v1/embeddings", {}), 404)["message"]
    assert "GET" in fault(server.ask(COMPLETIONS), 405)["message"]


def test_malformed_json(server):
    for body in (b"", b'{"prompt": "a"', b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000):
        assert fault(server.ask(COMPLETIONS, body), 400)["code"] == "invalid_json"


def test_bad_and_unsupported_fields_are_named(server):
    completions = {
        "prompt": [None, 5, [], [[]], [-1], [320], [1.5], ["a", 1]],
        "max_tokens": [-1, 1.5, "3", 1 << 70],
        "temperature": [-1, 1e99, "hot"],
        "top_p": [2],
        "top_k": [-2],
        "n": [0, 257],
        "seed": [0.5],
        "stop": [5, "", ["a"] * 33, "a" * 257],
        "stop_token_ids": [[320]],
        "logit_bias": [{"a": 1}, {"1": 101}, {"320": 1}],
        "logprobs": [21, True],
        "stream_options": [{"include_usage": True}],
        "suffix": ["end"],
        "best_of": [2],
        "guided_json": [{}],
    }
    chats = {
        "messages": [None, [], "a"],
        "tools": [[{"type": "function", "function": {"name": "f"}}]],
        "tool_choice": ["required"],
        "response_format": [{"type": "json_object"}],
        "top_logprobs": [1],
        "chat_template_kwargs": [{"messages": []}],
        "audio": [{}],
    }
    for path, good, bad in [(COMPLETIONS, {"prompt": "a"}, completions), (CHATS, {"messages": CHAT}, chats)]:
        for name, values in bad.items():
            for value in values:
                error = fault(server.ask(path, good | {name: value}), 400)
                assert error["param"] == name and name in error["message"], (value, error)
    for message, field, named in [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "content[0].type", "image_url"),
        ({"role": "tool", "content": "a"}, "role", "tool"),
        ({"role": "assistant", "tool_calls": [{}]}, "tool_calls", "tool_calls"),
        ({"role": "user"}, "content", "string"),
    ]:
        error = fault(server.ask(CHATS, {"messages": [message]}), 400)
        assert error["param"] == f"messages[0].{field}" and named in error["message"]


def test_a_body_over_the_limit(server):
    body = b" " * (5 << 20)
    assert "4194304 bytes" in fault(server.ask(COMPLETIONS, body), 413)["message"]
    fault(server.ask(COMPLETIONS, iter([body])), 413)
    # It is refused before it is sent.
    fault(server.ask(COMPLETIONS, b"", headers={"Authorization": "Bearer secret", "Content-Length": 1 << 40}), 413)
    assert server.ask("/health", headers={"Padding": "a" * 200_000}).status == 431


def test_large_bodies_have_bounded_room(server):
    assert "values" in fault(server.ask(COMPLETIONS, {"prompt": [1] * 2**20}), 413)["message"]
    large = {"prompt": "a", "user": '\\",' * 2**19}
    headers = {"Authorization": "Bearer secret", "Content-Length": 4 << 20}
    unfinished = []

    def is_full():
        unfinished.append(server.send(COMPLETIONS, b" " * ((4 << 20) - 1), headers=headers))
        return server.ask(COMPLETIONS, large).status == 429

    assert any(is_full() for _ in range(40)) and len(unfinished) >= 16
    assert len(tokens_of(server, "a")) == 16
    for connection in unfinished:
        connection.close()
    wait_until(lambda: server.ask(COMPLETIONS, large).status == 200)


def test_prompts_that_are_too_long(server):
    huge = "word " * 800_000
    for path, body in [
        (COMPLETIONS, {"prompt": [1] * 513}),
        (COMPLETIONS, {"prompt": [1] * 500, "max_tokens": 13, "stream": True}),
        (COMPLETIONS, {"prompt": ["a", huge]}),
        (CHATS, {"messages": [{"role": "user", "content": huge}]}),
    ]:
        error = fault(server.ask(path, body), 400)
        assert error["code"] == "context_length_exceeded" and "512" in error["message"]
    assert len(tokens_of(server, [1] * 500, max_tokens=12)) == len(tokens_of(server, [1] * 500)) == 12


def test_slow_senders_delay_nobody_and_are_dropped(cramped):
    with socket.create_connection(("127.0.0.1", cramped.port), 60) as silent:
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        halfway = cramped.send(COMPLETIONS, b"{", headers={"Content-Length": 100})
        assert len(tokens_of(cramped, "a")) == 16
        assert halfway.getresponse().status == 408
        assert silent.recv(1) == b""
        halfway.close()


def test_a_request_larger_than_the_cache_blocks_no_other(cramped):
    assert fault(cramped.ask(COMPLETIONS, {"prompt": [1] * 200}), 400)["code"] == "context_length_exceeded"
    prompts = [list(range(start, start + 30)) for start in (0, 40, 80, 120)]
    alone = [tokens_of(cramped, prompt, max_tokens=60) for prompt in prompts]
    before = cramped.metrics()
    together = cramped.complete(prompts, max_tokens=60, **ENDLESS)["choices"]
    assert [choice["token_ids"] for choice in together] == alone
    cramped.wait_until_idle()
    after = cramped.metrics()
    assert after["pages_free"] == 8 and after["preemptions_total"] > before["preemptions_total"]
    assert len(tokens_of(cramped, [5] * 100, max_tokens=28)) == 28


def resident_megabytes(server):
    return int(pathlib.Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_a_thousand_requests_with_disconnects(cramped):
    choose = random.Random(0)
    starts = [choose.choices(range(256), k=20) for _ in range(4)]
    cases = [
        {"prompt": choose.choice(starts) + choose.choices(range(256), k=choose.randint(1, 24))}
        | {"max_tokens": choose.randint(1, 24), "temperature": seed % 2, "seed": seed, "return_token_ids": True}
        for seed in range(50)
    ]
    alone = [cramped.complete(**case)["choices"][0]["token_ids"] for case in cases]

    def visit(number):
        """Whether it stayed."""
        choose = random.Random(number)
        case, stream, leaving = choose.randrange(len(cases)), choose.random() < 0.5, choose.random()
        connection = cramped.send(COMPLETIONS, cases[case] | {"stream": stream})
        if leaving < 0.3:
            if stream and leaving < 0.2:
                connection.getresponse().readline()
            connection.close()
            return False
        text = connection.getresponse().read().decode()
        connection.close()
        replies = events(text) if stream else [json.loads(text)]
        assert [token for reply in replies for token in reply["choices"][0]["token_ids"]] == alone[case]
        return True

    before, stayed, memory = cramped.metrics(), 0, []
    for first in range(0, 1000, 250):
        stayed += sum(at_once(visit, range(first, first + 250), 64))
        cramped.wait_until_idle()
        memory.append(resident_megabytes(cramped))
    preemptions = cramped.metrics()["preemptions_total"] - before["preemptions_total"]
    print(f"{stayed} stayed; {preemptions:.0f} preemptions; MB after each 250: {memory}")
    assert 600 < stayed < 800 and preemptions > 0
    assert memory[-1] - memory[0] < 3


def endless(server, stream):
    """A request that runs for minutes."""
    return server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 60_000, "stream": stream} | ENDLESS)


def test_a_full_queue_and_clients_that_leave(model):
    with start(model, "--max-queue", 2, "--cache-tokens", 1 << 17, "--drain-seconds", 0) as server:

        def wait_for(running, waiting):
            names = ("sequences_running", "sequences_waiting")
            wait_until(lambda: tuple(map(server.metrics().get, names)) == (running, waiting))

        running = [endless(server, stream) for stream in (True, False) * 2]
        wait_for(4, 0)
        waiting = [endless(server, stream) for stream in (True, False)]
        wait_for(4, 2)
        with pytest.raises(openai.RateLimitError) as refusal, server.client() as client:
            complete(client, stream=True)
        assert refusal.value.response.headers["retry-after"] == "1"
        # These wait for no place in the queue, and the second would never get one.
        fault(server.ask(COMPLETIONS, b"{"), 400)
        fault(server.ask(COMPLETIONS, {"prompt": "a", "n": 7}), 400)

        for connections, left in [(waiting, 4), (running, 0)]:
            for connection in connections:
                connection.close()
            wait_for(left, 0)
        server.wait_until_idle()
        assert server.metrics()["generated_tokens_total"] < 60_000

        # When the time to drain is over, an answer breaks off: it never looks complete.
        response = endless(server, True).getresponse()
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        assert server.process.wait(60) == 0 and "1 of the requests unanswered" in server.log()


def test_a_model_that_fails_gives_an_error(tmp_path):
    weights = llama_weights(CONFIG)
    weights["model.embed_tokens.weight"][7] = math.nan
    write_safetensors(write_llama(tmp_path, max_position_embeddings=1 << 16) / "model.safetensors", weights)
    with start(tmp_path, "--max-length", 512) as server, server.client() as client:
        message = fault(server.ask(COMPLETIONS, {"prompt": [7]}), 500)["message"]
        with pytest.raises(openai.APIError) as failure:
            list(complete(client, [7], stream=True))
        assert failure.value.message == message and message in server.log()
        assert len(tokens_of(server, [8], logit_bias={8: 100})) == 16


def test_two_replicas_and_sigterm(model, server):
    prompts = [[token] * 5 for token in range(16)]
    with start(model, "--devices", "cpu,cpu", "--cache-tokens", 1 << 16) as pair:
        choices = pair.complete(prompts, max_tokens=50, **ENDLESS)["choices"]
        assert [choice["token_ids"] for choice in choices] == [tokens_of(server, p, max_tokens=50) for p in prompts]
        metrics = pair.metrics()
        assert all(metrics[f'generated_tokens_total{{replica="{index}",device="cpu"}}'] for index in range(2))

        idle, holding = pair.send("/health"), endless(pair, True)
        idle.getresponse().read()
        holding.getresponse().readline()
        response = pair.send(COMPLETIONS, {"prompt": "a", "max_tokens": 500, "stream": True} | ENDLESS).getresponse()
        pair.process.send_signal(signal.SIGTERM)
        wait_until(lambda: pair.ask("/health").status == 503)
        assert "shutting down" in fault(pair.ask(COMPLETIONS, {"prompt": "a"}), 503)["message"]
        assert response.read().endswith(b"data: [DONE]\n\n")
        assert pair.process.poll() is None
        holding.close()
        assert pair.process.wait(20) == 0 and "unanswered" not in pair.log()
        idle.close()
