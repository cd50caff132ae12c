"""Between text and token ids: tokenizers, chat templates, streamed decoding and stop strings."""
