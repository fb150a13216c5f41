"""`--config FILE`: a TOML file of defaults for a command's other options."""

import tomllib
from pathlib import Path
from typing import Any

import click

from gta_server.cli import options
from gta_server.errors import SetupError
from gta_server.records import read_text


def _load(context: click.Context, config: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    known = {_key(option.opts[0]): option for option in context.command.params}
    defaults: dict[Any, Any] = {}
    for key, value in table.items():
        option = known.get(_key(key))
        if option is None or option is config:
            raise SetupError(f"{path}: there is no setting {key!r}; see `gta serve --help`")
        if option.name in defaults:
            raise SetupError(f"{path}: {key!r} is set twice")
        # As strings, the values meet the same checks as flags do: 1.5 is no port.
        values = [str(item) for item in (value if isinstance(value, list) else [value])]
        if isinstance(option.type, click.Path):
            values = [str(path.parent / Path(item).expanduser()) for item in values]
        defaults[option.name] = values if option.multiple else ",".join(values)
    context.default_map = defaults


def _key(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")


config_option = options.setting(
    "--config",
    type=options.FILE,
    callback=_load,
    is_eager=True,
    expose_value=False,
    help="A TOML file of these settings. Flags and the environment override it.",
)
