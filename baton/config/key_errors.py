"""Words pydantic's errors for the author of a settings file."""

import reprlib

from pydantic import ValidationError

from baton.config.key_hints import hint_for
from baton.config.sections import Section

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
        key = path.pop()
        message = f"unknown key {reprlib.repr(key)}{hint_for(key, path, kind, whole_file)}"
    elif template := _MESSAGES.get(problem["type"]):
        message = template.format_map(problem.get("ctx", {}))
    else:
        message = problem["msg"]
    if message.startswith("should"):
        return f"{'.'.join(path)} {message}, not {reprlib.repr(problem['input'])}"
    return f"{'.'.join(path)}: {message}" if path else message
