"""Converts between text and tokens: the tokenizer, chat templates, incremental detokenizing and reply parsing."""
