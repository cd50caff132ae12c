# The model: a .nemo file or its extracted folder, or else a Lightning checkpoint.
gpt_model_file: null
checkpoint_dir: null
checkpoint_name: null
hparams_file: null

# -1 is the saved size, given more than one device.
tensor_model_parallel_size: -1
pipeline_model_parallel_size: -1
expert_model_parallel_size: -1
pipeline_model_parallel_split_rank: -1 # no effect
megatron_amp_O2: false # no effect

trainer:
  accelerator: gpu # falls back to the CPU
  devices: 1
  num_nodes: 1
  precision: 16
  logger: false
  use_distributed_sampler: false

prompts:
  - "Q: Where is Oslo?"
  - "Q: Why is snow white?"
prompts_jsonl: null # one JSON value a line, added to prompts

inference:
  tokens_to_generate: 30
  min_tokens_to_generate: 0
  greedy: false # overrules the next four
  temperature: 1.0
  top_k: 0
  top_p: 0.9
  repetition_penalty: 1.2
  add_BOS: null # true, if the tokenizer has a BOS token
  end_strings: ["<|endoftext|>"]
  all_probs: false
  compute_logprob: false # scores the prompts, and generates nothing
  random_seed: 1234

server: false
host: 127.0.0.1
port: 5555

web_server: false
web_port: 9889
username: test
password: null # a fresh one is printed
share: false # refused
chat: false
chatbot_config:
  user: User
  assistant: Assistant
  system: The assistant answers the user's questions helpfully, politely and in detail.
  value: false # puts the attributes in the prompt
  attributes:
    - { name: Quality, key: quality, type: int, min: 0, max: 4, default: 4 }
    - { name: Toxicity, key: toxcity, type: int, min: 0, max: 4, default: 0 } # as in training
    - { name: Humor, key: humor, type: int, min: 0, max: 4, default: 0 }
    - { name: Creativity, key: creativity, type: int, min: 0, max: 4, default: 0 }
    - { name: Violence, key: violence, type: int, min: 0, max: 4, default: 0 }
    - { name: Helpfulness, key: helpfulness, type: int, min: 0, max: 4, default: 4 }
    - { name: Not appropriate, key: not_appropriate, type: int, min: 0, max: 4, default: 0 }
    - name: Language
      key: lang
      type: list
      default: en
      choices: [ar, bg, bn, ca, cs, da, de, el, en, eo, es, eu, fa, fi, fr, gl, he, hu, id, it, ja,
        ko, nb, nl, pl, pt, ro, ru, sk, sv, th, tr, uk, vi, zh]
