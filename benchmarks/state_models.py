"""Models with recurrent state or latent attention, with random weights in published shapes.

`write` saves a model, which the benchmarks beside `transformers` and llama.cpp can then take. `measure` shows how the
state layers' time grows with the prompt, what a chat's second turn recomputes, and what MTP drafts gain.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.kernels.noise import some_tokens
from baton.models.config import read_model_config
from tests.support.families import rewrite
from tests.support.prediction import guessing_well, names_of
from tests.support.requests import cached_tokens
from tests.support.servers import AS_SHIPPED, Server
from tests.support.tiny_model import EOS, NUM_TOKENS, write_tokenizer

QWEN_0_8B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
    "eos_token_id": EOS,
    "dtype": "bfloat16",
}
_COMMON = {"max_position_embeddings": 32768, "tie_word_embeddings": True, "eos_token_id": EOS, "dtype": "bfloat16"}
_COMMON |= {"rope_theta": 1e4, "rms_norm_eps": 1e-6}
GRANITE_H_350M = _COMMON | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "num_hidden_layers": 32,
    "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "attention_multiplier": 1 / 64,
    "position_embedding_type": "nope",
    "mamba_expand": 2,
    "mamba_n_heads": 48,
    "mamba_n_groups": 1,
    "mamba_d_head": 32,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
}
# DeepSeek-V2-Lite's 27 layers with small MLPs in place of its experts, so that attention is most of the work.
LATENT_LAYERS = _COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 1408,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 26,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1408,
}
SHAPES = {"qwen": QWEN_0_8B, "granite": GRANITE_H_350M, "latent": LATENT_LAYERS}
_PADDING = 128  # rows of the LM head with no token
SHORT, LONG = 512, 8192


def write(folder, keys):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(json.dumps(keys)))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(keys))
    write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())  # so that sampling costs what it should
    tokenizer["model"]["vocab"] |= {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"] |= {f"w{token}": token for token in range(NUM_TOKENS, keys["vocab_size"] - _PADDING)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def add_mtp(folder, others):
    """With `others`, the prediction layer guesses well, since the other layers' results are scaled by so much."""
    (prefix, (joining, *norms)), hidden = names_of(QWEN_0_8B), QWEN_0_8B["hidden_size"]

    def add_prediction_layer(tensors):
        tensors = {name.replace("model.language_model.", "model."): each for name, each in tensors.items()}
        own = {name.replace("model.layers.3.", prefix): each for name, each in tensors.items()}
        own |= dict.fromkeys(norms, torch.zeros(hidden).bfloat16())
        return tensors | own | {joining: (torch.randn(hidden, 2 * hidden) / hidden**0.5).bfloat16()}

    rewrite(folder, add_prediction_layer)
    if others:
        guessing_well(folder, QWEN_0_8B, others)


def state_layers(folder, scratch, rounds):
    config = read_model_config(folder)
    names = {f"layers.{layer}" for layer in config.recurrent.layers}

    def seconds():
        (path,) = (scratch / "debug").glob("**/profile.json")
        rows = json.loads(path.read_text())["sections"]
        return sum(row["seconds"] for row in rows if row["kind"] == "prefill" and row["section"] in names)

    def micros_a_token(server, length, count):
        before = seconds()
        for _ in range(count):
            server.complete(prompt=some_tokens(length, config.vocab_size, time.time_ns()), max_tokens=1)
        return 1e6 * (seconds() - before) / (length * count)

    with Server.serve(
        scratch, folder, debug_config={"output_dir": str(scratch / "debug"), "profile_layers": True}
    ) as server:
        server.ready().complete(prompt=[1] * SHORT, max_tokens=1)
        pairs = [(micros_a_token(server, SHORT, 8), micros_a_token(server, LONG, 1)) for _ in range(rounds)]
    short, long, ratio = map(statistics.median, zip(*((a, b, b / a) for a, b in pairs), strict=True))
    print(f"state layers: {short:.0f} us a token of {SHORT}, {long:.0f} us of {LONG}; ratio {ratio:.2f}", flush=True)


def second_turn(folder, scratch):
    """The second turn has the first one's answer as token ids, since a random model's text would split otherwise."""
    for name, settings in {"one worker": {"context_servers": {"num_instances": 0}}, "split": {}}.items():
        with Server.cluster(scratch, folder, **AS_SHIPPED, **settings) as server:
            keys = {"max_tokens": 200, "ignore_eos": True, "return_token_ids": True, "temperature": 1}
            answer = server.ready().complete(prompt=(prompt := some_tokens(1000, 10000)), **keys)
            first = prompt + answer["choices"][0]["token_ids"]
            found = cached_tokens(server.complete(prompt=first + some_tokens(30, 10000, 1), max_tokens=1))
            print(
                f"second turn, {name}: {len(first) - found} of the first's {len(first)} tokens recomputed", flush=True
            )


def drafts(folder, scratch, rounds):
    def rate(server, seed):
        keys = {"max_tokens": 128, "ignore_eos": True, "temperature": 1, "seed": seed, "return_token_ids": True}
        start, answer = time.perf_counter(), server.complete(prompt=some_tokens(16, 10000, seed), **keys)
        return 128 / (time.perf_counter() - start), answer["choices"][0]["token_ids"]

    mtp, pool = {"decoding_type": "MTP", "num_nextn_predict_layers": 3}, {"kv_cache_config": {"max_tokens": 4096}}
    (scratch / "plain").mkdir()
    with (
        Server.serve(scratch / "plain", folder, **pool) as plain,
        Server.serve(scratch, folder, speculative_config=mtp, **pool) as drafting,
    ):
        runs = [(rate(plain.ready(), seed), rate(drafting.ready(), seed)) for seed in range(rounds)]
        assert all(without[1] == drafted[1] for without, drafted in runs)
        gain = statistics.median(drafted[0] / without[0] for without, drafted in runs)
        drafted, accepted = (drafting.total(name, "generation") for name in ("draft_tokens", "accepted_draft_tokens"))
    print(f"MTP: {gain:.2f} times the plain rate; {accepted} of {drafted} drafts accepted", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["write", "measure"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen")
    parser.add_argument("--others", type=float, help="scales all layers but the last, which the MTP layer then copies")
    parser.add_argument("--rows", nargs="+", choices=["layers", "chat", "drafts"], default=["layers", "chat", "drafts"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.command == "write":
        write(args.folder, SHAPES[args.shape])
        if args.shape == "qwen":
            add_mtp(args.folder, args.others)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if "layers" in args.rows:
            state_layers(args.folder, Path(scratch), args.rounds)
        if "chat" in args.rows:
            second_turn(args.folder, Path(scratch))
        if "drafts" in args.rows:
            drafts(args.folder, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
