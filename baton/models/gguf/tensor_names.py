"""The safetensors name of each GGUF tensor, without its `.weight` or `.bias`. `blk.` stands for any layer's prefix.

An entry that has its ending, or whose tensor has none, names the whole tensor. One that begins with `/` gets no
prefix. `{}` is the number of an expert, in a tensor that holds them all.
"""

_PROJECTIONS = "gate", "up", "down"


def _experts(module: str) -> dict[str, str]:
    return {f"blk.ffn_{name}_exps": f"{module}.{{}}.{name}_proj" for name in (*_PROJECTIONS, "gate_up")}


def _shared_expert(module: str) -> dict[str, str]:
    return {f"blk.ffn_{name}_shexp": f"{module}.{name}_proj" for name in _PROJECTIONS}


DECODER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.attn_norm": "input_layernorm",
    **{f"blk.attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    "blk.attn_output": "self_attn.o_proj",
    "blk.ffn_norm": "post_attention_layernorm",
    **{f"blk.ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
}
HEAD_NORMS = {f"blk.attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
GEMMA_NORMS = {
    "blk.post_attention_norm": "post_attention_layernorm",
    "blk.ffn_norm": "pre_feedforward_layernorm",
    "blk.post_ffw_norm": "post_feedforward_layernorm",
}
BERT = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    **{f"blk.attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "blk.attn_output": "attention.output.dense",
    "blk.attn_output_norm": "attention.output.LayerNorm",
    "blk.ffn_up": "intermediate.dense",
    "blk.ffn_down": "output.dense",
    "blk.layer_output_norm": "output.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
MIXTURE = DECODER | _experts("mlp.experts") | {"blk.ffn_gate_inp": "mlp.gate"}
QWEN2_MOE = MIXTURE | _shared_expert("mlp.shared_expert") | {"blk.ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
GPT_OSS = MIXTURE | {"blk.post_attention_norm": "post_attention_layernorm", "blk.attn_sinks.weight": "self_attn.sinks"}
_PREDICTION = {f"blk.nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")}
_PREDICTION |= {f"blk.nextn.shared_head_{name}": f"shared_head.{name}" for name in ("norm", "head")}
GLM4_MOE = {
    **_PREDICTION,
    **MIXTURE,
    **HEAD_NORMS,
    **_shared_expert("mlp.shared_experts"),
    "blk.post_attention_norm": "post_attention_layernorm",
    "blk.exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
PHI3 = DECODER | {"blk.attn_qkv": "self_attn.qkv_proj", "blk.ffn_up": "mlp.gate_up_proj"}
GEMMA4 = {
    **DECODER,
    **HEAD_NORMS,
    **GEMMA_NORMS,
    **_experts("experts"),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.inp_gate": "per_layer_input_gate",
    "blk.proj": "per_layer_projection",
    "blk.post_norm": "post_per_layer_input_norm",
    "blk.layer_output_scale.weight": "layer_scalar",
    "blk.ffn_gate_inp": "router.proj",
    "blk.ffn_gate_inp.scale": "router.scale",
    "blk.ffn_down_exps.scale": "router.per_expert_scale",
    "blk.pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "blk.post_ffw_norm_1": "post_feedforward_layernorm_1",
    "blk.post_ffw_norm_2": "post_feedforward_layernorm_2",
}
DEEPSEEK = {
    **GLM4_MOE,
    **{f"blk.attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"blk.attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "blk.attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}


def _recurrent(module: str, **projections: str) -> dict[str, str]:
    own = {"ssm_conv1d": "conv1d", "ssm_dt.bias": "dt_bias", "ssm_norm": "norm", "ssm_out": "out_proj"}
    own |= {"ssm_a": "rate.weight", "ssm_d": "D"} | projections
    return {f"blk.{stored}": f"{module}.{name}" for stored, name in own.items()}


BARE = "blk.ssm_a", "blk.ssm_d"  # these have no ending
GRANITE_HYBRID = MIXTURE | _shared_expert("mlp") | _recurrent("mamba", ssm_in="in_proj")
QWEN_HYBRID = {
    **QWEN2_MOE,
    **HEAD_NORMS,
    **_PREDICTION,
    **_recurrent("linear_attn", ssm_in="in_proj_qkvz", attn_qkv_gate="in_proj_qkv_z", attn_qkv="in_proj_qkv"),
    **_recurrent("linear_attn", attn_gate="in_proj_z", ssm_ba="in_proj_ba", ssm_beta_alpha="in_proj_b_a"),
    **_recurrent("linear_attn", ssm_beta="in_proj_b", ssm_alpha="in_proj_a"),
    "blk.post_attention_norm": "post_attention_layernorm",
    "blk.nextn.eh_proj": "/mtp.fc",
    "blk.nextn.enorm": "/mtp.pre_fc_norm_embedding",
    "blk.nextn.hnorm": "/mtp.pre_fc_norm_hidden",
    "blk.nextn.shared_head_norm": "/mtp.norm",
}
