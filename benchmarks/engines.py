"""Runs one engine for `cpu.py` or `gpu.py`: engines.py NAME MODEL KEYWORDS_AS_JSON.

Each line of input is a job, and each line of output the seconds that it took. A job has prompts of
ids and a count of new tokens for each; counts of 0 ask for the prompts' log-probs. Decoding is
greedy and never stops early. An engine imports only its own library, so it may have its own Python.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class Megarun:
    def __init__(self, model, **settings):
        import megarun

        self.llm = megarun.load(model, progress=False, **settings)
        self.greedy = megarun.Options(temperature=0, ignore_eos=True)

    def generate(self, prompts, counts):
        options = [self.greedy.replace(max_tokens=count) for count in counts]
        return [result.token_ids for result in self.llm.generate(prompts, options)]

    def score(self, prompts):
        return self.llm.score(prompts)


class Transformers:
    """Takes requests of one length."""

    def __init__(self, model, device, dtype):
        from transformers import AutoModelForCausalLM, GenerationConfig

        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        self.model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def generate(self, prompts, counts):
        ids = self._tensor(prompts)
        rows = self.model.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=counts[0])
        return rows[:, ids.shape[1] :].tolist()

    def score(self, prompts):
        import torch

        scores = []
        with torch.inference_mode():
            for ids in self._tensor(prompts).split(4):
                logprobs = self.model(ids, use_cache=False).logits.log_softmax(2, torch.float32)
                scores.append(logprobs[:, :-1].gather(2, ids[:, 1:, None]))
        return torch.cat(scores).tolist()

    def _tensor(self, prompts):
        import torch

        return torch.tensor(prompts, device=self.model.device)


class LlamaCpp:
    """Through its C interface, which decodes many sequences in one batch."""

    MAX_TOKENS, MAX_SEQUENCES = 2048, 16

    def __init__(self, model, num_threads, repack):
        import llama_cpp

        self.api = api = llama_cpp
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.use_extra_bufts = repack
        weights = api.llama_model_load_from_file(model.encode(), loading)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights))
        options = api.llama_context_default_params()
        options.n_threads = options.n_threads_batch = num_threads
        options.n_ctx, options.n_seq_max = self.MAX_TOKENS, self.MAX_SEQUENCES
        options.kv_unified = True
        self.context = api.llama_init_from_model(weights, options)
        self.batch = api.llama_batch_init(self.MAX_TOKENS, 0, 1)

    def generate(self, prompts, counts):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        sequences, num_cached = [list(prompt) for prompt in prompts], 0
        for _ in range(counts[0]):
            last_rows = self._evaluate(sequences, num_cached)
            num_cached = len(sequences[0])
            for sequence, row in zip(sequences, last_rows, strict=True):
                sequence.append(self._likeliest(row))
        return [sequence[len(prompts[0]) :] for sequence in sequences]

    def _evaluate(self, sequences, num_cached):
        batch, row, last_rows = self.batch, 0, []
        for index, sequence in enumerate(sequences):
            for position in range(num_cached, len(sequence)):
                batch.token[row], batch.pos[row] = sequence[position], position
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, index
                batch.logits[row] = position == len(sequence) - 1
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        return last_rows

    def _likeliest(self, row):
        import numpy as np

        logits = self.api.llama_get_logits_ith(self.context, row)
        return int(np.ctypeslib.as_array(logits, (self.vocab_size,)).argmax())


class OpenVino:
    """OpenVINO GenAI's continuous batching, on a GGUF file."""

    def __init__(self, model, num_threads, precision):
        import openvino_genai

        self.api, limits = openvino_genai, openvino_genai.SchedulerConfig()
        limits.cache_size, limits.max_num_batched_tokens = 1, 512
        properties = dict.fromkeys(("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"), precision)
        properties |= {"INFERENCE_NUM_THREADS": num_threads, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(model, limits, "CPU", properties)

    def generate(self, prompts, counts):
        import numpy as np
        from openvino import Tensor

        inputs = [Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        options = [self.api.GenerationConfig(max_new_tokens=n, ignore_eos=True) for n in counts]
        return [result.m_generation_ids[0] for result in self.pipeline.generate(inputs, options)]


class Vllm:
    """Its CPU build, in this process. Nothing reports home, and its one rank stays on loopback."""

    def __init__(self, model):
        os.environ |= {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        import vllm

        self.api = vllm
        self.llm = vllm.LLM(
            model, dtype="bfloat16", max_model_len=2048, distributed_executor_backend="uni"
        )

    def generate(self, prompts, counts):
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        options = [
            self.api.SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in counts
        ]
        results = self.llm.generate(inputs, options, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]


class IkLlamaCpp:
    """Has no Python interface, so its own benchmark does the timing. That picks no tokens."""

    def __init__(self, model, program, num_threads, repack):
        self.command = [Path(program).resolve(), "-m", Path(model).resolve()]
        self.command += ["-t", str(num_threads), "-c", "2048"]
        if repack:
            self.command.append("-rtr")

    def seconds(self, prompts, counts):
        num_in, num_out = len(prompts[0]), counts[0]
        sizes = ["-npp", str(num_in), "-ntg", str(num_out), "-npl", str(len(prompts))]
        with tempfile.TemporaryDirectory() as folder:  # for the log that it leaves
            done = subprocess.run(
                self.command + sizes, cwd=folder, capture_output=True, text=True, check=True
            )
        rows = (
            line.replace(" ", "").split("|") for line in (done.stdout + done.stderr).split("\n")
        )
        row = next(row for row in rows if row[:2] == ["", str(num_in)])
        prefill_seconds, decode_seconds = float(row[5]), float(row[7])
        # It takes a step for every new token, where the others get the first from the prompt.
        return prefill_seconds + decode_seconds * (num_out - 1) / num_out


def run(engine, prompts, counts):
    if isinstance(engine, IkLlamaCpp):
        return engine.seconds(prompts, counts)
    start = time.perf_counter()
    if any(counts):
        assert list(map(len, engine.generate(prompts, counts))) == counts
    else:
        assert len(engine.score(prompts)) == len(prompts)
    return time.perf_counter() - start


def main():
    name, model, keywords = sys.argv[1:]
    # Libraries print, so replies get the real stdout to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    engines = Megarun, Transformers, LlamaCpp, IkLlamaCpp, OpenVino, Vllm
    engine = {kind.__name__: kind for kind in engines}[name](model, **json.loads(keywords))
    for line in sys.stdin:
        print(run(engine, *json.loads(line)), file=replies, flush=True)


if __name__ == "__main__":
    main()
