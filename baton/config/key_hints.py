"""Says what the author of an unknown key may have meant. No hint names a key that is ignored or refused."""

import functools

from baton.config import vllm_keys
from baton.config.sections import Section
from baton.config.similar_names import closest_name
from baton.config.trtllm_keys import ALL_GROUPS, FLATTENED, GROUPS, RENAMED

TOP = ""  # the place of a top-level key
_OTHER_NAMES = {"host": "hostname", "ep_size": "moe_expert_parallel_size"}  # flags that differ from their keys


@functools.cache
def key_places(whole_file: type[Section]) -> dict[str, list[str]]:
    """Returns the sections that each key may stand in. A worker key is listed as at the top level only."""
    places = {key: [TOP] for key in whole_file.model_fields}
    for name, section in whole_file.subsections().items():
        if name not in ALL_GROUPS:
            for key in section.model_fields:
                places.setdefault(key, []).append(name)
        elif name in GROUPS:
            for key in section.model_fields.keys() - whole_file.model_fields.keys():
                places.setdefault(key, []).append(name)
    return places


def hint_for(key: str, path: list[str], kind: type[Section], whole_file: type[Section]) -> str:
    """Returns the end of the message about an unknown `key`, found at `path` in settings of type `kind`."""
    section, places = kind, key_places(whole_file)
    for name in path:
        section = section.subsections()[name]

    def place_of(name: str) -> str:
        is_top = TOP in places[name]
        needs_cluster = not path and kind is not whole_file and (is_top or GROUPS[0] in places[name])
        place = "at the top level" if is_top else f"under {' or '.join(places[name])}"
        return f"{place} of a cluster's file" if needs_cluster else place

    key = key.replace("-", "_")  # vLLM's files spell keys as flags
    if key in section.model_fields:
        return f"; did you mean '{key}'?"
    if path[-1:] == ["speculative_config"] and key in ("method", "model"):
        return f"; Baton calls it {'decoding_type' if key == 'method' else 'speculative_model'}"
    if key == "max_tokens":  # moving it would shrink the KV pool
        return "; each request limits its own output, and kv_cache_config.max_tokens is the size of the KV pool"
    if key in places:
        return f"; it belongs {place_of(key)}"
    if key == "models":
        return "; only `baton disaggregated` and `baton check` take a list of models, at the top level of their file"
    if key in vllm_keys.RENAMED:
        return f"; that is vLLM's name, and Baton's is {vllm_keys.RENAMED[key]}"
    if key in vllm_keys.ADVICE:
        return f"; that is vLLM's key; here, {vllm_keys.ADVICE[key]}"

    # Of these two fields, one is only accepted, and a cluster's file refuses the other.
    useless = ["eagle3_one_model", *(["server_role"] if kind is whole_file else [])]
    usable = [name for name in (*section.model_fields, *places) if name not in useless]
    renamed = {old.rpartition(".")[2]: new for old, new in (RENAMED | vllm_keys.RENAMED).items()}
    # The ignored and refused keys compete too, or a slip in one of them would be taken for some other key.
    known = [*usable, *renamed, "models", *section.no_effect, *section.unsupported, *FLATTENED, *useless]
    meant = _OTHER_NAMES.get(key) or closest_name(key, known)
    if meant in usable:
        if meant not in section.model_fields:  # a key that can stand here is likelier than one that must move
            meant = closest_name(key, [name for name in section.model_fields if name in usable]) or meant
        return f"; did you mean '{meant}'{'' if meant in section.model_fields else f', {place_of(meant)}'}?"
    if meant in renamed or (meant == "models" and not path and kind is whole_file):
        return f"; did you mean '{renamed.get(meant, meant)}'?"
    return "; `baton schema` lists the keys"
