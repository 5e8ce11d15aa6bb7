"""Between text and tokens: tokenizer, chat templates, incremental detokenizing and stop strings."""
