"""Keeps an answer within a schema, pattern or grammar, by masking the tokens of each draw."""
