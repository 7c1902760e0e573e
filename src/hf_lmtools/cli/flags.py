"""Reads a command's words so that every flag takes effect or is refused."""

from argparse import ArgumentError
from collections.abc import Mapping, Sequence

from jsonargparse import ArgumentParser, Namespace

# A recipe's settings are layered, so that a later flag overrides an earlier one. But a second one of these looks as if
# it would be added to the first.
INPUTS = (
    "data",
    "validation_data",
    "task_data",
    "languages",
    "unseen_languages",
    "llm",
    "translator",
    "encoder",
    "model",
)
TRUTHS, NEAR_TRUTHS = {"true": True, "false": False}, ("yes", "no", "on", "off", "0", "1")


def parse(parser: ArgumentParser, words: Sequence[str]) -> Namespace:
    """Returns the arguments, and in their `typed` the names of the flags that the command line itself gave.

    A flag may be given only once, unless it is a recipe's setting. An on/off flag stands alone, or takes `true` or
    `false`.
    """
    parser.allow_abbrev = False  # An abbreviation would hide a repeated flag.
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    words, plain, typed = list(words), list[str](), list[str]()
    while words and words[0] != "--":
        flag, has_value, value = (word := words.pop(0)).partition("=")
        if not flag.startswith("--") or " " in flag:
            plain.append(word)
            continue
        action = actions.get(flag)
        name = flag[2:] if action is None else action.dest
        if name in typed and (name in INPUTS or "--config" not in actions):
            raise ArgumentError(None, f"{flag} is given twice, and only one could count. Pass it once.")
        typed.append(name)
        is_switch = getattr(action, "const", None) is True
        if not (is_switch or isinstance(getattr(action, "default", None), bool)):
            plain.append(word)
            continue
        if not has_value:
            following = words[0].lower() if words else ""
            if following in NEAR_TRUTHS and is_switch:
                raise ArgumentError(
                    None, f"Is {words[0]!r} a text or the value of {flag}? Use true or false, or put texts first."
                )
            value = words.pop(0) if following in (*TRUTHS, *NEAR_TRUTHS) else "true"
        if not is_switch:
            plain.append(f"{flag}={value}")
        elif value.lower() not in TRUTHS:
            raise ArgumentError(None, f"{flag} takes true or false, not {value!r}.")
        elif TRUTHS[value.lower()]:
            plain.append(flag)
        else:
            typed.remove(name)
    args = parser.parse_args(plain + words)
    args.typed = typed
    return args


def refuse_unused(args: Namespace, reasons: Mapping[str, object]) -> None:
    """Raises for a typed flag that has a reason why it would do nothing. A group's holds for its unlisted flags."""
    for name in args.get("typed", ()):
        if reason := reasons.get(name, reasons.get(name.partition(".")[0])):
            raise ArgumentError(None, f"--{name} would have no effect: {reason}. Leave it out.")
