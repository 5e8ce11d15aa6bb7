"""Configs for models whose weights are made on the spot."""

TINY_BERT = {
    "architectures": ["BertModel"],
    "vocab_size": 120,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TINY_SCORER = {**TINY_BERT, "architectures": ["BertForSequenceClassification"], "num_labels": 1}
TINY_T5 = {
    "architectures": ["T5ForConditionalGeneration"],
    "vocab_size": 120,
    "d_model": 32,
    "d_ff": 40,
    "d_kv": 16,
    "num_heads": 2,
    "num_layers": 1,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
}
