"""From a path to a `Checkpoint`: a model's configuration, its tokenizer, and its unread weights.

Three questions are kept apart. `storage` knows where the bytes are. Each family of writers has a
`config` module that says what model it is, and a `names` module that says what each tensor is.
"""
