"""Parses a command line and its recipe, so that every flag either takes effect or is rejected."""

from argparse import ArgumentError
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ActionConfigFile, ArgumentParser, Namespace

from ..models.xbridge.backbones import SUB_CONFIGS

# A recipe's flag may be repeated, and the last one wins. These may not, since a user would expect them to accumulate.
UNREPEATABLE = ("data", "validation_data", "task_data", "languages", "unseen_languages", "model", *SUB_CONFIGS)
BOOLEANS, BOOLEAN_LIKE = {"true": True, "false": False}, ("yes", "no", "on", "off", "0", "1")
SHIPPED_RECIPES = Path(__file__).parents[1] / "configs"
COMMAND_FLAGS = ("config", "json", "debug", "typed")


def parse(parser: ArgumentParser, words: Sequence[str]) -> Namespace:
    """Returns the parsed arguments. Their `typed` attribute names the flags that were given on the command line.

    A flag may be given only once, unless it is a recipe's setting. A boolean flag stands alone, or takes `true` or
    `false`.
    """
    parser.allow_abbrev = False  # An abbreviation would hide a repeated flag.
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    words, normalised, typed = list(words), list[str](), list[str]()
    while words and words[0] != "--":
        flag, has_value, value = (word := words.pop(0)).partition("=")
        if not flag.startswith("--") or " " in flag:
            normalised.append(word)
            continue
        action = actions.get(flag)
        name = flag[2:] if action is None else action.dest
        if name in typed and (name in UNREPEATABLE or "--config" not in actions):
            raise ArgumentError(None, f"{flag} is given twice, but only one value can be used. Pass it once.")
        typed.append(name)
        is_store_true = getattr(action, "const", None) is True
        if not (is_store_true or isinstance(getattr(action, "default", None), bool)):
            normalised.append(word)
            continue
        if not has_value:
            following = words[0].lower() if words else ""
            if following in BOOLEAN_LIKE and is_store_true:
                raise ArgumentError(
                    None, f"Is {words[0]!r} a text or the value of {flag}? Use true or false, or put texts first."
                )
            value = words.pop(0) if following in (*BOOLEANS, *BOOLEAN_LIKE) else "true"
        if not is_store_true:
            normalised.append(f"{flag}={value}")
        elif value.lower() not in BOOLEANS:
            raise ArgumentError(None, f"{flag} takes true or false, not {value!r}.")
        elif BOOLEANS[value.lower()]:
            normalised.append(flag)
        else:
            typed.remove(name)
    args = parser.parse_args(normalised + words)
    args.typed = typed
    return args


def refuse_unused(args: Namespace, reasons: Mapping[str, object]) -> None:
    """Raises if a flag on the command line would have no effect.

    Args:
        args: the result of `parse`.
        reasons: why each flag would have no effect, or a false value if it has one. The entry for a group such as
            `stage2` applies to each `stage2.*` flag that has no entry of its own.
    """
    for name in args.get("typed", ()):
        if reason := reasons.get(name, reasons.get(name.partition(".")[0])):
            raise ArgumentError(None, f"--{name} would have no effect: {reason}. Leave it out.")


def recipe_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in args.as_dict().items() if name not in COMMAND_FLAGS}


def add_config_argument(parser: ArgumentParser, kind: str) -> None:
    """Adds `--config`, which takes a YAML file or the name of a recipe that ships with the package."""
    recipes = {path.stem: path for path in sorted((SHIPPED_RECIPES / kind).glob("*.yaml"))}
    # The docs name recipes by these paths, and their commands should also work outside a checkout.
    by_path = {f"configs/{kind}/{path.name}": path for path in recipes.values()}

    class Config(ActionConfigFile):
        def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
            if not Path(value).is_file() and (value := (recipes | by_path).get(name := value)) is None:
                raise ValueError(f"There is no file {name}. Pass a YAML file, or one of {', '.join(recipes)}.")
            super().__call__(parser, namespace, str(value), option_string)

    parser.add_argument("--config", action=Config, help=f"Read a YAML recipe, or one of: {', '.join(recipes)}.")
