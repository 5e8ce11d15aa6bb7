"""Reads a YAML file of settings into plain mappings."""

import re
import reprlib
from pathlib import Path
from typing import Any

import yaml

from baton.errors import SetupError, first_line
from baton.files import read_text

MAX_FILE_BYTES = 1 << 20
_TEXT = "tag:yaml.org,2002:str"
_TEXT_KEYS = ("model", "served_model_name", "revision", "hf_revision")  # `revision: 0123456` is not a number


class _Loader(yaml.SafeLoader):
    """A loader that lowers the case of keys, and refuses a repeated key, of which PyYAML would keep the last."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._by_name: set[yaml.Node] = set()  # mappings whose keys are the user's own names, and stay as written

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if isinstance(value := super().construct_object(node, deep), int):
                str(value)  # in hex, a number can be longer than Python will print
            return value
        except (ValueError, LookupError, AttributeError, ArithmeticError):  # as from `2001-02-30` or `!!bool 3`
            problem = f"{reprlib.repr(node.value)} cannot be read as YAML's {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if node not in self._by_name:
                    key.value = key.value.lower()
                elif not key.tag.endswith(":merge"):
                    key.tag = _TEXT
                if key.value == "lora_modules":
                    self._by_name.add(value)
                if key.value in seen:
                    problem = f"the key {reprlib.repr(key.value)} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if key.value in _TEXT_KEYS and each.tag.endswith((":int", ":float", ":timestamp")):
                        each.tag = _TEXT
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Keeping one entry for each key stops merges of merges from growing without bound.
        names = [key.value if isinstance(key, yaml.ScalarNode) else id(key) for key, _ in node.value]
        node.value = list(dict(zip(names, node.value, strict=True)).values())


def read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(read_text(path, MAX_FILE_BYTES), str(path))


def parse_yaml(text: str, path: str) -> dict[str, Any]:
    try:
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        at_fault = "".join(text.splitlines()[error.problem_mark.line :][:1]) if error.problem_mark else ""
        if secret := re.search("api_key|admin_key", at_fault.lower()):
            error.problem = f"{secret[0]} should be given once, in quotes"  # PyYAML's own words may show its value
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise SetupError(f"{path}{line}: {error.problem}{hint}") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{path} is not valid YAML: {first_line(error)}") from None
    if not isinstance(settings, dict | None):
        raise SetupError(f"{path} must hold lines of `key: value`")
    return settings or {}
