"""The click group of `baton`: how it reads a command line, lists its commands and words an unknown flag."""

import inspect
import os
from typing import Any

import click

from baton.cli.flag_errors import refuse_vllm_short_flags, unknown_flag


class CommandGroup(click.Group):
    group_class = type  # a group inside this one behaves alike

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Reads `baton MODEL` as `baton serve MODEL`, if MODEL is a folder, is a file or has a slash."""
        first = args[0] if args else "-"
        is_model = first not in self.commands and first[:1] != "-" and ("/" in first or os.path.exists(first))
        if is_model and "serve" in self.commands:
            args = ["serve", *args]
        return super().parse_args(ctx, _with_one_value_a_flag(args))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            refuse_vllm_short_flags(command, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:  # click would suggest any flag with some of the same letters
            raise unknown_flag((error.ctx or ctx).command, error.option_name) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists each command with its whole first paragraph, which click would cut to one line."""
        rows = [
            (name, " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split()))
            for name, command in sorted(self.commands.items())
            if not command.hidden
        ]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


def _with_one_value_a_flag(args: list[str]) -> list[str]:
    """vLLM's `--lora-modules` takes any number of values, and click's flags a fixed number, so the flag is repeated."""
    spread: list[str] = []
    for arg in args:
        follows_a_value = len(spread) > 1 and spread[-2].replace("_", "-") == "--lora-modules"
        is_another = follows_a_value and not arg.startswith("-") and ("=" in arg or arg.startswith("{"))
        spread += [spread[-2], arg] if is_another else [arg]
    return spread
