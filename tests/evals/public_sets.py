"""A few model-written rows in the layout of each public set."""

import json

ALL_TASKS = "gsm8k,mmlu,mmlu_cloze,json_mode,piqa,wikitext"
_NAME = {"type": "string", "maxLength": 4}
SCHEMA = {
    "type": "object",
    "properties": {"boat": _NAME, "crew": {"type": "array", "items": _NAME, "maxItems": 2, "uniqueItems": True}},
    "required": ["boat"],
}


def _lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def _sums(*numbers):
    return _lines(*({"question": f"{n} and 1?", "answer": f"Add.\n#### {n + 1:,}"} for n in numbers))


FILES = {
    "gsm8k/train_first100.jsonl": _sums(*range(6)),
    "gsm8k/test.jsonl": _sums(999, 40),
    "mmlu/dev/old_boats_dev.csv": "What floats?,wood,lead,gold,iron,A\n",
    "mmlu/test/old_boats_test.csv": '"Which, of these,\nsails?",cart,yawl,sled,None,B\nWhat steers?,a,b,rudder,d,C\n',
    "json_mode_eval/json_mode_eval.jsonl": _lines(
        {"schema": SCHEMA, "completion": '{"boat": "Tern", "crew": ["Al", "Bo"]}'}
    ),
    "piqa/valid.jsonl": _lines(
        {"goal": "Dry a cup", "sol1": "Use rain.", "sol2": "Use a towel.", "label": 1},
        {"goal": "Grüße", "sol1": "the 🦉", "sol2": "é", "label": 0},
    ),
    "wikitext2/wiki.test.raw": " \n = Oar = \n It rows . \n \n = = Use = = \n Pull . \n = Keel = \n It is below . \n",
}


def write_sets(folder, change=lambda name, text: text):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(change(name, text).encode())
    return folder
