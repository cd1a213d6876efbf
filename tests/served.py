"""A tiny language model, written with NumPy alone, and a server to run it."""

import collections
import http.client
import json
import os
import signal
import struct
import subprocess
import sys
import tempfile
import time

import numpy as np

SPECIAL_TOKENS = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
MERGES = "Ġ t|h e|Ġt he|i n|e r|Ġ a|o n|r e|a n|an d|Ġa n|in g|o r|e s|Ġ s|Ġ w|l l|l o|Ã ©|â Ģ|Ġ Ġ|Ċ Ċ".split("|")
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
BOS, EOS = 256 + len(MERGES), 257 + len(MERGES)
# As in many real models, there are more rows than the tokenizer has tokens.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def byte_alphabet():
    """GPT-2's character for each byte."""
    others = iter(range(256, 512))
    return [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(others)) for b in range(256)]


def added_tokens(contents, first):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return [{"id": first + index, "content": content, **flags} for index, content in enumerate(contents)]


def bos_processor(bos):
    """Puts `<s>` before a text."""
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}},
    }


def write_tokenizer(folder, template=TEMPLATE):
    """Byte-level BPE. A token below 256 is that byte, and the merges and the special tokens follow."""
    pieces = byte_alphabet() + [merge.replace(" ", "") for merge in MERGES]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added_tokens(SPECIAL_TOKENS, BOS),
        "pre_tokenizer": byte_level,
        "post_processor": bos_processor(BOS),
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": MERGES},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})


def write_safetensors(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = {"float32": "F32", "float16": "F16"}[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *(tensor.tobytes() for tensor in tensors.values())]))


def llama_weights(config, seed=0):
    """Large enough that each next token depends on all before it."""
    random = np.random.default_rng(seed)
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    def draw(shape):
        values = random.standard_normal(shape, np.float32)
        return 1 + values / 10 if len(shape) == 1 else values * (1.5 / shape[1] ** 0.5)

    return {f"{name}.weight": draw(shape) for name, shape in shapes.items()}


def write_llama(folder, seed=0, shards=1, **changes):
    """A whole model's folder. `changes` are to `CONFIG`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    weights = llama_weights(config, seed)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights)
        return folder
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: weights[name] for name in weights if files[name] == file})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def command(*arguments):
    """SMALTI_TEST_COMMAND names a binary to test in place of the package's command."""
    program = os.environ.get("SMALTI_TEST_COMMAND")
    return [*([program] if program else [sys.executable, "-B", "-m", "smalti"]), *map(str, arguments)]


def environment(**variables):
    """Ours, without the key that a developer may have set."""
    inherited = {name: value for name, value in os.environ.items() if name != "SMALTI_API_KEY"}
    return inherited | {name: str(value) for name, value in variables.items()}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)


class Server:
    """`smalti serve` on a free port of loopback, with the model named "model". It stops at the end of a `with`.

    It runs on the CPU unless `flags` name devices. `variables` go to its environment.
    """

    def __init__(self, model, *flags, **variables):
        device = [] if {"--device", "--devices"} & set(flags) else ["--device", "cpu"]
        arguments = command("serve", model, "--port", 0, "--served-name", "model", *device, *flags)
        self.key = variables.get("SMALTI_API_KEY")
        self._log = tempfile.TemporaryFile("a+")
        self.process = subprocess.Popen(
            arguments, env=environment(**variables), stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on http://127.0.0.1:"), line + self.log()
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
        with self.process, self._log:
            status, log = self.process.wait(60), self.log()
        assert failure or (status == 0 and "panicked" not in log), log

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def client(self):
        """The official one."""
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def send(self, path, body=None, method=None, headers=None):
        """The connection, with the request sent and nothing read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def ask(self, *request, **options):
        """The response, with its `text`."""
        connection = self.send(*request, **options)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def complete(self, prompt, **fields):
        """The JSON of a completion, greedy and with its tokens' ids unless `fields` say otherwise."""
        response = self.ask("/v1/completions", {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def metrics(self):
        """Each without its `smalti_`: as it is printed, and under its bare name summed over its labels."""
        values = collections.Counter()
        for line in self.ask("/metrics").text.splitlines():
            if not line.startswith("#"):
                name, value = line.removeprefix("smalti_").rsplit(" ", 1)
                values.update(dict.fromkeys([name, name.partition("{")[0]], float(value)))
        return dict(values)

    def wait_until_idle(self):
        """Until no sequence is left and every page is free."""

        def is_idle():
            now = self.metrics()
            left = now["sequences_running"] + now["sequences_waiting"] + now["sequences_preempted"]
            return left == 0 and now["pages_free"] == now["pages"]

        wait_until(is_idle)
