"""`smalti generate` and `smalti bench serve`, where models come from, and how their text becomes tokens."""

import hashlib
import http.server
import json
import os
import pathlib
import random
import signal
import socket
import subprocess
import threading

import pytest

import served
from served import Server, write_json, write_llama

FLAGS = ["--device", "cpu", "--step-tokens", 32]
ONE_AT_A_TIME = [*FLAGS, "--max-batch", 1]
COMMIT = "c0" * 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), shards=2, max_position_embeddings=1 << 16)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *ONE_AT_A_TIME, SMALTI_API_KEY="secret") as server:
        yield server


def smalti(*arguments, status=0, stdin=None, **variables):
    environment = served.environment(**variables)
    done = subprocess.run(served.command(*arguments), env=environment, input=stdin, capture_output=True, timeout=300)
    # Not as text, which would change the ends of lines.
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status and "panicked" not in done.stderr, done.stdout + done.stderr
    return done


def generate(model, *flags, **options):
    return smalti("generate", model, "--prompt", "Hello", "--max-tokens", 20, *FLAGS, *flags, **options)


def test_generate_answers_as_the_server_does(model, server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    reply = server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 20, "temperature": 0})
    done = generate(model, "--system", "Be brief.")
    assert done.stdout == json.loads(reply.text)["choices"][0]["message"]["content"] + "\n"
    assert "weights" in done.stderr and "20 written" in done.stderr

    text = server.complete("Hello", max_tokens=20, temperature=0.9, top_k=50, top_p=0.9, seed=3)["choices"][0]["text"]
    drawn = ["--raw", "--temperature", 0.9, "--top-k", 50, "--top-p", 0.9, "--seed", 3]
    assert (
        smalti("generate", model, "--prompt", "-", "--max-tokens", 20, *FLAGS, *drawn, stdin=b"Hello").stdout
        == text + "\n"
    )
    stop = [character for character in text if character.isalnum()][-1]
    assert generate(model, *drawn, "--stop", stop).stdout == text[: text.index(stop)] + "\n"


def test_ctrl_c_ends_generate(tmp_path):
    model = write_llama(tmp_path, max_position_embeddings=1 << 16, eos_token_id=None)
    write_json(model / "tokenizer_config.json", {})
    arguments = served.command("generate", model, "--prompt", "a", "--raw", "--max-tokens", 60_000, *FLAGS)
    # A shell starts its background jobs with the signal ignored, and children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGINT, before)
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=20)[1] and process.returncode == -signal.SIGINT


def test_mistakes_are_named(model, server, tmp_path):
    def refusal(*arguments, **variables):
        return smalti(*arguments, status=1, **variables).stderr

    other = write_llama(tmp_path / "other", architectures=["MambaForCausalLM"], model_type="mamba")
    assert "mamba" in refusal("serve", other, "--port", 0).lower()
    assert "neither a folder nor a name" in refusal("generate", tmp_path / "nothing", "--prompt", "a")
    assert f"port {server.port}" in refusal("serve", model, "--port", server.port)
    assert "API key" in refusal("serve", model, "--port", 0, SMALTI_API_KEY="")
    assert "--max-tokens" in refusal("generate", model, "--prompt", "a", "--max-tokens", 4_000_000_000, *FLAGS)

    too_long = refusal("generate", model, "--prompt", "a", "--max-tokens", 100_000, *FLAGS)
    assert "plus --max-tokens must be" in too_long and "weights" not in too_long

    broken = write_llama(tmp_path / "broken")
    served.write_tokenizer(broken, template=None)
    assert "--raw" in refusal("generate", broken, "--prompt", "a")
    (tmp_path / "t.jinja").write_text("{{ raise_exception('No ' ~ thing ~ '!') }}")
    flags = ["--chat-template", tmp_path / "t.jinja", "--template-variable", "thing=chat"]
    assert "No chat!" in refusal("generate", broken, "--prompt", "a", *flags)
    (broken / "tokenizer.json").write_text('{"model": 1')
    assert "tokenizer.json" in refusal("generate", broken, "--prompt", "a")


def test_bench_counts_every_token(model, server):
    """Some of the tokens have no text."""
    sizes = ["--prompt-tokens", 20, "--max-tokens", 30, "--concurrency", "1,3", "--requests", 2]
    before = server.metrics()
    lines = smalti("bench", "serve", "--url", server.url, *sizes, "--json", SMALTI_API_KEY="secret").stdout.splitlines()
    levels = [json.loads(line) for line in lines]
    assert [(it["concurrency"], it["requests"], it["output_tokens"]) for it in levels] == [(1, 2, 60), (3, 3, 90)]
    for level in levels:
        assert level["tokens_per_second"] == pytest.approx(level["output_tokens"] / level["seconds"])
        for times in (level["time_to_first_token_ms"], level["time_between_tokens_ms"]):
            assert 0 <= times["median"] <= times["p99"] < 1e3 * level["seconds"]
    assert server.metrics()["cached_tokens_total"] == before["cached_tokens_total"]

    assert "401" in smalti("bench", "serve", "--url", server.url, status=1).stderr
    table = smalti("bench", "serve", model, *sizes, *ONE_AT_A_TIME).stdout.splitlines()
    assert [row.split()[:2] for row in table[1:]] == [["clients", "requests"], ["1", "2"], ["3", "3"]]


class Hub(http.server.ThreadingHTTPServer):
    """Has the one model owner/name. As on the real hub, its weights are behind a redirect to another server."""

    def __init__(self, files, storage=None):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.files, self.storage, self.url = files, storage, f"http://127.0.0.1:{self.server_port}"
        self.asked, self.token, self.spoil = [], None, None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class HubRequest(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Connection": "close"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body if sent is None else sent)

    def do_GET(self):
        hub, (repository, _, rest) = self.server, self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.asked.append((self.command, name, self.headers["Authorization"], self.headers["Range"]))
        if repository != "/owner/name":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if revision not in ("main", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        body = hub.files[name]
        if hub.storage and name.endswith(".safetensors"):
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Linked-Size": len(body)}
            return self.answer(302, linked | {"X-Repo-Commit": COMMIT, "Location": hub.storage.url + self.path})
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        sent, hub.spoil = hub.spoil and hub.spoil(body), None
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'W/"{hashlib.sha1(body).hexdigest()}"'}
        return self.answer(206 if start else 200, headers, body[start:], sent)

    do_HEAD = do_GET


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    hub = Hub(files, storage=Hub(files))
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    hub.cache = tmp_path / "hub/models--owner--name"
    yield hub
    hub.storage.close()
    hub.close()


def test_a_model_is_downloaded_once(model, hub):
    hub.token, hub.storage.spoil = "key", lambda body: body[:1000]
    expected = generate(model).stdout
    assert generate("owner/name", HF_TOKEN="key").stdout == expected
    assert [asked[2:] for asked in hub.storage.asked] == [(None, None), (None, "bytes=1000-"), (None, None)]
    assert (hub.cache / "refs/main").read_text() == COMMIT
    for name, body in hub.files.items():
        link = hub.cache / "snapshots" / COMMIT / name
        assert link.read_bytes() == body and link.readlink().parent == pathlib.Path("../../blobs")
    assert len(list((hub.cache / "blobs").iterdir())) == len(hub.files)

    hub.asked.clear()
    assert generate("owner/name", "--revision", COMMIT, HF_TOKEN="key").stdout == expected
    assert generate("owner/name", HF_HUB_OFFLINE=1).stdout == expected
    assert [asked[:2] for asked in hub.asked] == [("HEAD", "config.json")]
    # Ours, but nothing listens on it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert generate("owner/name", HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}").stdout == expected


def test_what_the_hub_refuses_or_gets_wrong(hub):
    def refusal(*flags, name="owner/name", **variables):
        return generate(name, *flags, status=1, **variables).stderr

    assert "no such model" in refusal(name="owner/other")
    assert "`v2`" in refusal("--revision", "v2")
    assert "not the name of a branch" in refusal("--revision", "../x")
    assert "HF_HUB_OFFLINE" in refusal(HF_HUB_OFFLINE=1)
    hub.token = "key"
    assert "gated" in refusal()
    hub.token = None

    def with_file(name, content):
        kept, hub.files[name] = hub.files[name], json.dumps(content).encode()
        message = refusal()
        hub.files[name] = kept
        (hub.cache / "snapshots" / COMMIT / name).unlink()
        return message

    assert "mamba" in with_file("config.json", {"architectures": ["MambaForCausalLM"], "model_type": "mamba"}).lower()
    assert "../../x" in with_file("model.safetensors.index.json", {"weight_map": {"a": "../../x"}})
    assert hub.storage.asked == []

    hub.storage.spoil = lambda body: body[::-1]
    assert "checksum" in refusal()
    assert not list(hub.cache.glob("snapshots/*/*.safetensors")) and not list(hub.cache.rglob("*.incomplete"))
    assert not (hub.cache / "refs").exists()


def split_then_bytes(folder):
    """As Llama 3 and Qwen have it, with leftovers from training and a token that only the settings list."""
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [split, tokenizer["pre_tokenizer"] | {"use_regex": False}]
    tokenizer |= {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
    }
    (new,) = served.added_tokens(["<think>"], served.BOS + len(served.SPECIAL_TOKENS))
    listed = {new.pop("id"): new | {"special": False}}
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": THINKING}]
    return tokenizer, {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": listed,
        "additional_special_tokens": ["</think>"],
        "chat_template": templates,
    }


def sentence_piece(folder):
    """As Llama 2 has it."""
    merges = ["▁ t", "h e", "▁t he", "▁ a", "▁ ▁", "n d"]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theandé", *(m.replace(" ", "") for m in merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    replace = [{"type": "Replace", "pattern": {"String": old}, "content": new} for old, new in (" ▁", "▁ ")]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    tokenizer = {
        "added_tokens": served.added_tokens(special, 0),
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace[0]]},
        "post_processor": served.bos_processor(1),
        "decoder": {"type": "Sequence", "decoders": [replace[1], {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
    }
    (folder / "chat_template.jinja").write_text(THINKING)
    return tokenizer, {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": "no"}


THINKING = """\
{{- bos_token }}
{%- set last = namespace(user=-1) %}
{% for message in messages %}
    {% if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
    {% if message['role'] == 'assistant' %}
        {% generation %}
{{ message.content.split('</think>')[-1].lstrip('\\n') | trim + eos_token }}
        {% endgeneration %}
    {% else %}
[{{ message.role.upper() }}] {{ message | tojson if message.content.startswith('a') else message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt and not tools %}
{{ last.user }}{% if enable_thinking is defined and enable_thinking is false %}<think>{% endif %}
{% endif %}
"""


@pytest.mark.parametrize("kind", [split_then_bytes, sentence_piece])
def test_tokens_are_those_of_transformers(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = write_llama(tmp_path, max_position_embeddings=1 << 16)
    tokenizer, settings = kind(model)
    write_json(model / "tokenizer.json", tokenizer)
    write_json(model / "tokenizer_config.json", settings | {"bos_token": "<s>", "eos_token": "</s>"})
    reference = (
        transformers.LlamaTokenizer if kind is sentence_piece else transformers.PreTrainedTokenizerFast
    ).from_pretrained(model)

    choose = random.Random(0)
    parts = [
        *" \n\t\r'S1aé—😀語\u0301\xa0\0",
        "  ",
        "\n\n",
        " the",
        "and",
        "'ll",
        "2024",
        "</s>",
        "<think>",
        "</think>",
    ]
    texts = ["".join(choose.choices(parts, k=choose.randint(1, 8))) for _ in range(150)]
    with Server(model, *ONE_AT_A_TIME) as server:
        choices = server.complete(texts, max_tokens=0)["choices"]
        assert [choice["prompt_token_ids"] for choice in choices] == [reference.encode(text) for text in texts]
        for start in range(0, 30, 3):
            roles = ["user", "assistant", "user"]
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts[start:], strict=False)]
            variables = {"enable_thinking": start % 2 == 0}
            body = {"messages": messages, "max_tokens": 1, "chat_template_kwargs": variables, "return_token_ids": True}
            expected = reference.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
            assert json.loads(server.ask("/v1/chat/completions", body).text)["prompt_token_ids"] == expected
        # A continuation keeps its first space.
        word = reference.encode("a the")[-1]
        assert server.complete("a", max_tokens=2, logit_bias={word: 100})["choices"][0]["text"] == " the the"
