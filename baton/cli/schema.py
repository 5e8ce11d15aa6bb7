import json

import click


@click.command()
@click.option("--markdown", is_flag=True, help="Print the reference of keys in its place.")
def schema(markdown: bool) -> None:
    """Print the JSON Schema of a cluster's file, with which an editor completes and checks its keys."""
    # Imported here, since no other command needs them.
    from baton.config.json_schema import json_schema
    from baton.config.key_page import key_page

    print(key_page().rstrip() if markdown else json.dumps(json_schema(), indent=1))
