"""Words the error for a flag that a command lacks: it names Baton's flag or key, or says that there is none."""

import click

from baton.config import trtllm_keys, vllm_keys
from baton.config.key_hints import TOP, key_places
from baton.config.schema import ClusterConfig, ServerConfig
from baton.config.similar_names import closest_name

# `baton generate` has names of its own for some keys.
_GENERATE_FLAGS = {
    "max_seq_len": "max_session_tokens",
    "max_batch_size": "max_decode_sequences",
    "kv_cache_config.dtype": "kv_storage_dtype",
}


def refuse_vllm_short_flags(command: click.Command, args: list[str]) -> None:
    """Refuses the likes of `-dp` and `-cc` by name, since click would read them as `-d`, and as `-c c`."""
    own = {name for param in command.params for name in param.opts}
    takes_value = {name for option in _options(command) if not option.is_flag for name in option.opts}
    for previous, arg in zip(["", *args], args, strict=False):
        if arg == "--":
            return
        flag = "-O" if arg.startswith("-O") else arg.partition("=")[0].partition(".")[0]
        is_value = previous[:2] + previous[2:].replace("-", "_") in takes_value
        if flag in vllm_keys.SHORT_FLAGS and flag not in own and not is_value:
            raise unknown_flag(command, flag)


def unknown_flag(command: click.Command, flag: str) -> click.UsageError:
    name = vllm_keys.SHORT_FLAGS.get(flag) or flag.lstrip("-").replace("-", "_")
    return click.UsageError(f"`baton {command.name}` has no flag {flag[:100]}; {_advice(command, name)}")


def _options(command: click.Command) -> list[click.Option]:
    return [param for param in command.params if isinstance(param, click.Option)]


def _advice(command: click.Command, name: str) -> str:
    flags = [flag for each in _options(command) if not each.hidden for flag in (*each.opts, *each.secondary_opts)]
    shown = [flag.removeprefix("--") for flag in flags if flag.startswith("--")]
    first, stem = name.partition(".")[0], name.removeprefix("no_")  # vLLM has `--section.key` and `--no-switch`
    if name in shown:
        return f"use --{name}"
    if name == "model" and any(param.name == name for param in command.params):
        return f"give the model first, as in `baton {command.name} MODEL`"
    if advice := vllm_keys.ADVICE.get(first) or vllm_keys.ADVICE.get(stem):
        return f"that is vLLM's flag; here, {advice}" + (" (--set KEY=VALUE sets a key)" if "`" in advice else "")
    if first == "speculative_config":
        return "use --set speculative_config.decoding_type=TYPE, and that section's other keys"
    if key := _key_named(name) or _key_named(stem):
        if (own := _GENERATE_FLAGS.get(key)) in shown:
            return f"use --{own}"
        return _how_to_set(command, key, "VALUE" if stem == name else "false", "set" in shown)
    if stem in trtllm_keys.NO_EFFECT:
        return "it would have no effect in Baton, so leave it out"
    if refusal := trtllm_keys.UNSUPPORTED.get(stem):
        return f"that is not supported; {refusal.why}"
    if (meant := closest_name(name, [*shown, *trtllm_keys.NO_EFFECT, *trtllm_keys.UNSUPPORTED])) in shown:
        return f"did you mean --{meant}?"
    return "no key has that name either, and --help lists the flags"


def _key_named(name: str) -> str | None:
    """Returns the dotted key that a flag's name stands for, if there is one that takes effect."""
    key = trtllm_keys.our_name(vllm_keys.RENAMED.get(name, "hostname" if name == "host" else name))
    places = key_places(ClusterConfig).get(key.partition(".")[0])
    if not places:
        return None
    return key if TOP in places else f"{places[-1] if places[0] in trtllm_keys.GROUPS else places[0]}.{key}"


def _how_to_set(command: click.Command, key: str, value: str, has_set: bool) -> str:
    if key == "server_role":
        return "that is a flag of `baton serve`"
    if not has_set or (command.name == "serve" and key.partition(".")[0] not in ServerConfig.model_fields):
        return f"{key} is a key of a cluster's file, for `baton disaggregated`"
    return f"use --set {key}={value}"
