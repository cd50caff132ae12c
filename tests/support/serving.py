"""A tiny model with transformers as its reference, and ways to call a server."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import requests
import torch
import transformers
from tritonclient.utils import np_to_triton_dtype

from support.fixtures import LLAMA3
from support.processes import wait_until

NAME = "org/tiny"
INFER = f"/v2/models/{NAME}/infer"
TRITON_GENERATE = f"/v2/models/{NAME}/generate"
CONTEXT = 4096
PROMPT = "The baker counts 12 yellow boats"
LONG_ANSWER = {"prompt": PROMPT, "max_tokens": 4000, "temperature": 0}
QUESTION = "Why?"  # the model answers a question mark with its end token
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | tojson }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}{{ speaker or 'assistant' }}:{% endif %}"
)


@dataclass
class Reference:
    """The model as transformers runs it."""

    folder: Any
    model: Any
    tokenizer: Any

    @classmethod
    def write(cls, folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA3.folder / "tokenizer")
        tokenizer.chat_template = TEMPLATE
        torch.manual_seed(3)
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=CONTEXT,
            initializer_range=0.3,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
        _end_only_after(model, tokenizer.convert_tokens_to_ids("?"))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return cls(folder, model, tokenizer)

    @property
    def eos_id(self):
        return self.tokenizer.eos_token_id

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids, skip_special_tokens=True):
        return self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def chat_ids(self, messages, **variables):
        variables = {"add_generation_prompt": True} | variables
        return self.encode(
            self.tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        )

    def table(self, token_ids):
        """Log-probs, [tokens, vocabulary]: row j is for the token after j."""
        return self.model(torch.tensor([token_ids])).logits[0].log_softmax(-1)

    def logprobs(self, token_ids):
        """Of every token but the first."""
        return self.table(token_ids)[range(len(token_ids) - 1), token_ids[1:]].tolist()

    def generate(self, prompt, count, **options):
        """The new ids, greedy unless `options` say otherwise."""
        ids = torch.tensor([self.encode(prompt) if isinstance(prompt, str) else prompt])
        rows = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
        )
        return rows[0, ids.shape[1] :].tolist()

    def text(self, prompt, count, **options):
        return self.decode(self.generate(prompt, count, **options))


def _end_only_after(model, token_id):
    """The first hidden feature says that the last token was `token_id`, which is never drawn."""
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    embedding[:, 0] = -0.1
    embedding[token_id, 0] = 1000
    head[:, 0] = head[token_id] = head[model.config.eos_token_id] = 0
    head[model.config.eos_token_id, 0] = 5


class Client(requests.Session):
    """Takes paths, not URLs."""

    def __init__(self, url):
        super().__init__()
        self.url, self.trust_env = url, False
        self.address = url.removeprefix("http://")

    def request(self, method, path, **keywords):
        return super().request(method, self.url + path, **{"timeout": 120} | keywords)

    def ask(self, path, /, **fields):
        """The body of a reply that must be a success."""
        reply = self.post(path, json=fields)
        assert reply.status_code == 200, reply.text
        return reply.json(parse_constant=_refuse_constant)

    def refusal(self, path, /, status=400, **fields):
        return error_message(self.post(path, json=fields), status)

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.+)$", self.get("/metrics").text, re.M)[1])


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def error_message(reply, status=400):
    """Checks that the error has the form of its path's protocol."""
    assert reply.status_code == status, reply.text
    path, body = reply.request.path_url, reply.json()
    if path in ("/generate", "/api"):
        message = body["message"]
    else:
        message = body["error"] if path.startswith("/v2") else body["error"]["message"]
    assert isinstance(message, str)
    return message


def events(reply):
    """The objects of a stream of server-sent events."""
    for line in reply.iter_lines(chunk_size=None):
        if line and line != b"data: [DONE]":
            yield json.loads(line.removeprefix(b"data: "))


def triton_inputs(module, **columns):
    """For `tritonclient.http` or `.grpc`, shaped [rows, 1] as NeMo's client sends them."""
    inputs = []
    for name, values in columns.items():
        array = np.array(values, object if isinstance(values[0], str) else None).reshape(-1, 1)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def send_without_reading(port, path, **fields):
    """The open socket of a request."""
    body = json.dumps(fields).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(head.encode() + body)
    return connection


@dataclass
class Served:
    process: psutil.Popen
    client: Client
    grpc_address: str | None
    log: Any


@contextmanager
def megarun_serve(log, *args, **keywords):
    """`megarun serve` in a process of its own, on a free port."""
    command = [sys.executable, "-m", "megarun", "serve", *map(str, args), "--port", "0"]
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **keywords)
    try:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        urls = dict(re.findall(r"(http|grpc)://(\S+)", log.read_text()))
        with Client(f"http://{urls['http']}") as client:
            yield Served(process, client, urls.get("grpc"), log)
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()
