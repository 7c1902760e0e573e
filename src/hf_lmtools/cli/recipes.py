"""Defines `--config`, which takes a YAML file or the name of a recipe that ships with the package."""

from pathlib import Path
from typing import Any

from jsonargparse import ActionConfigFile, ArgumentParser, Namespace

SHIPPED = Path(__file__).parents[1] / "configs"
COMMAND_FLAGS = ("config", "json", "debug", "typed")


def recipe_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in args.as_dict().items() if name not in COMMAND_FLAGS}


def add_config_argument(parser: ArgumentParser, kind: str) -> None:
    recipes = {path.stem: path for path in sorted((SHIPPED / kind).glob("*.yaml"))}
    # The docs name recipes by these paths, and their commands should also work outside a checkout.
    by_path = {f"configs/{kind}/{path.name}": path for path in recipes.values()}

    class Config(ActionConfigFile):
        def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
            if not Path(value).is_file() and (value := (recipes | by_path).get(name := value)) is None:
                raise ValueError(f"There is no file {name}. Pass a YAML file, or one of {', '.join(recipes)}.")
            super().__call__(parser, namespace, str(value), option_string)

    parser.add_argument("--config", action=Config, help=f"Read a YAML recipe, or one of: {', '.join(recipes)}.")
