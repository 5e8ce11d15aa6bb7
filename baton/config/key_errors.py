"""Words pydantic's errors for the author of a settings file."""

import reprlib

from pydantic import ValidationError

from baton.config.sections import Section
from baton.config.trtllm_keys import FLATTENED, GROUPS, RENAMED
from baton.errors import did_you_mean

_UNKNOWN_KEY = ("extra_forbidden", "invalid_key")
# By the type of the error, filled in from its context.
_MESSAGES = {
    **dict.fromkeys(["model_type", "dict_type"], "should be a section of `key: value` lines"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "should be a valid integer"),
    **dict.fromkeys(["float_type", "float_parsing", "finite_number"], "should be a finite number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "should be a valid boolean"),
    "string_type": "should be a valid string",
    "string_too_short": "should have at least {min_length} character",
    "list_type": "should be a valid list",
    "literal_error": "should be {expected}",
    "greater_than": "should be greater than {gt:.15g}",
    "greater_than_equal": "should be greater than or equal to {ge:.15g}",
    "less_than_equal": "should be less than or equal to {le:.15g}",
    "value_error": "{error}",
}


def describe_error(error: ValidationError, kind: type[Section], whole_file: type[Section]) -> str:
    """Describes the first error in a section of type `kind`. `whole_file` is searched for where unknown keys belong."""
    problem = min(error.errors(), key=lambda each: each["type"] not in _UNKNOWN_KEY)  # a typo explains a missing key
    path = list(map(str, problem["loc"]))
    if problem["type"] in _UNKNOWN_KEY:
        key, section = path.pop(), kind
        for name in path:
            section = section.subsections()[name]
        elsewhere = "" if path or kind is whole_file else " of a cluster's file"
        message = f"unknown key {reprlib.repr(key)}{_hint(key, section, whole_file, elsewhere)}"
    elif template := _MESSAGES.get(problem["type"]):
        message = template.format_map(problem.get("ctx", {}))
    else:
        message = problem["msg"]
    if message.startswith("should"):
        return f"{'.'.join(path)} {message}, not {reprlib.repr(problem['input'])}"
    return f"{'.'.join(path)}: {message}" if path else message


def _hint(key: str, section: type[Section], whole_file: type[Section], elsewhere: str) -> str:
    """Returns a hint for an unknown key: the section that it belongs in, or the key that it resembles."""
    sections = whole_file.subsections()
    if key in whole_file.model_fields:
        return f"; it belongs at the top level{elsewhere}"
    if key in sections[GROUPS[0]].model_fields:
        return f"; it belongs under {' or '.join(GROUPS)}{elsewhere}"
    if homes := [name for name, other in sections.items() if key in other.model_fields]:
        return f"; it belongs under {' or '.join(homes)}"
    if key == "models":
        return "; only `baton disaggregated` and `baton check` take a list of models, at the top level of their file"
    if key == "host":
        return "; did you mean 'hostname'?"
    old_names = {*FLATTENED, *(old.rpartition(".")[2] for old in RENAMED)} - {key}
    return did_you_mean(key, [*section.model_fields, *section.no_effect, *section.unsupported, *old_names])
