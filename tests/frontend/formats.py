"""Published chat templates, and a tiny model whose tokenizer has a template's special tokens."""

import json
import os
import re
from pathlib import Path

from tokenizers import Tokenizer

from tests.support.tiny_model import write_tiny_model

TEMPLATES = Path(__file__).parents[2] / ".venv/templates/trl/chat_templates"  # `make templates` fills it
END_OF_TURN = (
    r"<\|(im_end|eot_id|call|return|end_of_text|observation)\|>|</s>|<.end.of.sentence.>|<\|tool_response>|<turn\|>"
)
_SPECIAL = re.compile(
    r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value)>"
)


def published(name):
    """Returns a template of TRL's collection, or of the folder that CHAT_TEMPLATES names."""
    folder = TEMPLATES if (TEMPLATES / f"{name}.jinja").exists() else Path(os.environ.get("CHAT_TEMPLATES", TEMPLATES))
    return (folder / f"{name}.jinja").read_text()


def write_model_for(folder, template, more=""):
    """Writes a model in which each mark of the template is one special token, as it is in the real one."""
    write_tiny_model(folder, vocab_size=400)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(template + more)))])
    tokenizer.save(str(folder / "tokenizer.json"))
    eos = tokenizer.token_to_id("</s>")
    for name, keys in [
        ("tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}),
        ("config.json", {**json.loads((folder / "config.json").read_text()), "eos_token_id": eos}),
    ]:
        (folder / name).write_text(json.dumps(keys))
    return folder
