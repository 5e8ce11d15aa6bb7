"""The keys that say where a cluster's processes run, and how they reach each other."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from baton.cluster.sections import Section, as_name


class NetworkKeys(Section):
    """Of a cluster's file, and of `baton serve`."""


class LauncherKeys(Section):
    launcher: Annotated[Literal["local"], BeforeValidator(as_name)] = "local"
