# yaml-language-server: $schema=schema.json
# The generation worker drafts from n-grams, and from text that a grammar forces. Answers do not change.
model: HuggingFaceTB/SmolLM2-135M-Instruct
generation_servers:
  speculative_config:
    decoding_type: NGram
    # Or, with the 1.7B as `model`: {decoding_type: DraftTarget, speculative_model: HuggingFaceTB/SmolLM2-135M-Instruct}
