"""Reads arguments as kubectl's flag parser would, and rewrites them into a form that click accepts."""

import logging
import re
from itertools import islice

import click

log = logging.getLogger("forward")

Item = list[str]
"""A flag with its value, or one positional word."""

_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")
_HIGHEST_LEVEL = 10
_PORT_PAIR = re.compile(r"\+?[0-9]+|[\w-]*:[\w+-]+")


class KubectlCommand(click.Command):
    """A click command that also accepts kubectl's ways of writing flags.

    Examples are `-n=x`, `--flag=true`, `--a_flag`, `-v 6`, and a `--` before the positional arguments.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        needed = sum(isinstance(param, click.Argument) for param in self.params)
        items, rest = _split(args, self)
        items = _without_levels(items, needed, has_more=len(rest) > 1)
        late = self.late_arguments(ctx, rest[1:], missing=needed - sum(map(_is_positional, items)))
        plain = [*_for_click(items, self), *(["--", *late] if late else [])]
        if not ctx.resilient_parsing:
            _check_repeats(self, ctx, plain)
        return super().parse_args(ctx, plain)

    def late_arguments(self, ctx: click.Context, words: list[str], missing: int) -> list[str]:
        """Pick the positional arguments out of `words`, which are the words after the first `--`.

        `missing` is how many positional arguments the command still lacks. If the command lacks none, any
        word here is a usage error.
        """
        if words and missing <= 0 and not ctx.resilient_parsing:
            ctx.fail(f"{self.name} runs no command; drop the -- and what follows it")
        return words


class CommandRunner(KubectlCommand):
    """A command that accepts `-- COMMAND` after its arguments.

    The words of COMMAND are stored in `ctx.meta["command"]`, which is None if there is no COMMAND.
    """

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]

    def late_arguments(self, ctx: click.Context, words: list[str], missing: int) -> list[str]:
        late: list[str] = []
        # kubectl also accepts the target and the ports after `--`, so these words may be arguments and not a
        # command. Our ports are optional. So if only they are missing, the words count as arguments only when
        # the first word looks like a port.
        if missing > 1 or (missing == 1 and words and _PORT_PAIR.fullmatch(words[0])):
            while words and (words[0] != "--" or not late):
                if (word := words.pop(0)) != "--":
                    late.append(word)
            words = words[1:]
        ctx.meta["command"] = words or None
        return late


def _check_repeats(command: click.Command, ctx: click.Context, args: list[str]) -> None:
    """Warn of a repeated flag, whose last value wins as in kubectl. A repeated `-f` or `-d` is an error."""
    _, _, given = command.make_parser(ctx).parse_args(list(args))
    for option in _options(command):
        if _takes_value(option) and not option.multiple and given.count(option) > 1:
            if option.opts[0] in ("-f", "-d"):
                ctx.fail(f"{option.opts[0]} is given more than once; {command.name} takes only one")
            log.warning("%s is given more than once; only the last one counts", option.opts[-1])


def subcommand_first(args: list[str], shared: click.Command) -> list[str]:
    """Reorder `-n shop tcp` to `tcp -n shop`. The options of `shared` tell which flags take a value."""
    items, _ = _split(args, shared)
    count = 0
    for item in items:
        if _is_positional(item) and not item[0].isdigit():  # a number is the level of `-v`
            # Leave these flags in front. `forward` itself accepts them, and a subcommand would refuse a flag
            # such as `--version`.
            if all(re.fullmatch(r"-v+|--verbose|-h|--help|--version", word) for word in args[:count]):
                break
            return [args[count], *args[:count], *args[count + 1 :]]
        count += len(item)
    return args


def _split(args: list[str], command: click.Command) -> tuple[list[Item], list[str]]:
    """Return the items before the first `--`, and the remaining words, which start with that `--`."""
    valued = {"--v"} | {name for each in _options(command) if _takes_value(each) for name in each.opts}
    items: list[Item] = []
    words = iter(args)
    for word in words:
        if word == "--":
            return items, [word, *words]
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            word = name.replace("_", "-") + equals + value
            awaits_value = word in valued
        else:  # `-in shop` takes the next word as the value of `-n`, but `-nin` means `-n in`
            letters = [f"-{letter}" in valued for letter in word[1:] if word.startswith("-")]
            awaits_value = letters[-1:] == [True] and sum(letters) == 1
        items.append([word, *islice(words, awaits_value)])
    return items, []


def _without_levels(items: list[Item], needed: int, *, has_more: bool) -> list[Item]:
    """Drop each number that follows `-v` as kubectl's log level, as in `-v 6`.

    Our `-v` needs no level, so a number after `-v` may also be a port, as in `svc/web -v 80`. `needed` is how
    many positional arguments the command takes. `has_more` says whether any words follow a `--`.
    """
    kept: list[Item] = []
    for index, item in enumerate(items):
        if index and items[index - 1] == ["-v"] and re.fullmatch(r"[0-9]{1,9}", item[0]):
            before = sum(map(_is_positional, kept))
            after = [each[0] for each in items[index + 1 :] if _is_positional(each)]
            precedes_target = not before and (not after[0].isdigit() if after else has_more)
            # A word with a slash or a dot, such as `svc/web`, cannot be a port and must be the target. The
            # number before that word is then a log level, and not the name of a pod.
            target_is_next = precedes_target and (has_more or bool(re.search("[/.]", after[0])))
            is_spare = before + len(after) >= needed or target_is_next
            if len(item[0]) == 1 or (is_spare and (precedes_target or int(item[0]) == _HIGHEST_LEVEL)):
                continue
        kept.append(item)
    return kept


def _for_click(items: list[Item], command: click.Command) -> list[str]:
    switches = {"--help"} | {name for option in _options(command) if option.is_flag for name in option.opts}
    plain: list[Item] = []
    for item in items:
        name, equals, value = item[0].partition("=")
        if re.fullmatch(r"--v[= ][0-9]+|--v|-v=?[0-9]+", " ".join(item)):
            plain.append(["-v"])
        elif name in switches and value.lower() in _TRUE:
            plain.append([name])
        elif name in switches and value.lower() in _FALSE:
            plain = [each for each in plain if each != [name]]
        else:
            plain.append([name, value] if equals and re.fullmatch(r"-[nlsfo]", name) else item)
    return [word for item in plain for word in item]


def _options(command: click.Command) -> list[click.Option]:
    return [param for param in command.params if isinstance(param, click.Option)]


def _takes_value(option: click.Option) -> bool:
    return not (option.is_flag or option.count)


def _is_positional(item: Item) -> bool:
    return item == ["-"] or not item[0].startswith("-")
