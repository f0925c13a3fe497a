"""k3s's command line, from a service whose arguments systemd has joined with spaces."""

import itertools
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from k3s_shutdownd.host.services import ServiceUnit

_SUBCOMMANDS = ("server", "agent")
_OPERATORS = ";&|<>"
_SHELLS = ("sh", "bash", "dash")
# All the flags whose paths we read, up to where the path begins.
_PATH_FLAG = re.compile(
    r"--?(?:[cdo]|config|data-dir|write-kubeconfig|container-runtime-endpoint)[= ](?:unix://)?"
    r"|--?kubelet-arg[= ]-*(?:root-dir|config|config-dir)="
)


@dataclass(frozen=True)
class Invocation:
    subcommand: str
    arguments: list[str]
    assignments: dict[str, str]
    """The variables that `env` or a shell sets for it."""


def k3s_invocation(
    service: ServiceUnit, environment: Mapping[str, str], exists: Callable[[str], bool]
) -> Invocation | None:
    """Of `k3s [flags] server|agent [flags]`, also behind `env`, `nice` or `sh -c`."""
    pieces = [service.program, *service.arguments.split(" ")]
    variables = environment if service.expands_variables else None
    shell = next((index for index, piece in enumerate(pieces) if PurePath(piece).name in _SHELLS), len(pieces))
    if option := next((i for i in range(shell + 1, len(pieces)) if re.fullmatch(r"-[a-z]*c[a-z]*", pieces[i])), None):
        # The script is one argument, so the quotes within it are still there.
        script = _substitute(" ".join(pieces[option + 1 :]), variables)
        if found := _invocation(_expand(_split(script, _OPERATORS), environment), _OPERATORS):
            return found
    return _invocation(_rejoin_paths(_expand(pieces, variables), exists))


def _invocation(words: list[str], operators: str = "") -> Invocation | None:
    for start in (index for index, word in enumerate(words) if "k3s" in PurePath(word).name and "=" not in word):
        rest = list(itertools.takewhile(lambda word: not word or word.strip(operators), words[start + 1 :]))
        assignments = dict(word.split("=", 1) for word in words[:start] if re.match(r"\w+=", word))
        for index, word in enumerate(rest):
            if word in _SUBCOMMANDS:
                return Invocation(word, rest[:index] + rest[index + 1 :], assignments)
            is_value = index > 0 and rest[index - 1] in ("-d", "--data-dir", "-c", "--config")
            if not word.startswith("-") and not is_value:
                break
    return None


def _rejoin_paths(words: list[str], exists: Callable[[str], bool]) -> list[str]:
    """Makes one word again of a path that has spaces. What other values fall apart into is ignored as stray words."""
    joined: list[str] = []
    while words:
        word, *words = words
        # The flag is in this word, or in the one before it.
        texts = (word, f"{joined[-1]} {word}") if joined and "=" not in joined[-1] else (word,)
        if flag := next(filter(None, map(_PATH_FLAG.match, texts)), None):
            count = _words_in_path(flag.string[flag.end() :], words, exists)
            word, words = " ".join([word, *words[:count]]), words[count:]
        joined.append(word)
    return joined


def _words_in_path(start: str, following: list[str], exists: Callable[[str], bool]) -> int:
    """The disk decides, since k3s also tolerates stray words. Until k3s has made the path, it ends at the next flag."""
    for count in reversed(range(len(following) + 1)):
        if exists(" ".join([start, *following[:count]])):
            return count
    return len(
        list(itertools.takewhile(lambda word: word[:1] not in ("", "-") and word not in _SUBCOMMANDS, following))
    )


def _expand(words: list[str], variables: Mapping[str, str] | None) -> list[str]:
    """As in systemd.service(5): `$NAME` alone becomes any number of words, and `${NAME}` part of one."""
    expanded = []
    for word in words:
        if variables is not None and re.fullmatch(r"\$\w+", word):
            expanded += _split(variables.get(word[1:], ""))
        else:
            expanded.append(_substitute(word, variables))
    return expanded


def _substitute(text: str, variables: Mapping[str, str] | None) -> str:
    if variables is None:
        return text
    return re.sub(r"\$\$|\$\{(\w+)\}", lambda match: variables.get(match[1], "") if match[1] else "$", text)


def _split(text: str, operators: str = "") -> list[str]:
    words = shlex.shlex(text, posix=True, punctuation_chars=operators)
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:  # an unclosed quote, which systemd lets pass in a variable
        return [word.strip("\"'") for word in text.split()]
