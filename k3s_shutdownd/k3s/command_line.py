"""k3s's command line, from a service whose arguments systemd has joined with spaces."""

import itertools
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import PurePath

from k3s_shutdownd.host.services import Service

_SUBCOMMANDS = ("server", "agent")
_SHELLS = ("sh", "bash", "dash")
# All the flags whose paths we read, up to where the path begins.
_PATH_FLAG = re.compile(
    r"--?(?:[cdo]|config|data-dir|write-kubeconfig|container-runtime-endpoint)[= ](?:unix://)?"
    r"|--?kubelet-arg[= ]-*(?:root-dir|config|config-dir)="
)


def k3s_invocation(
    service: Service, environment: Mapping[str, str], exists: Callable[[str], bool]
) -> tuple[str, list[str]] | None:
    """The subcommand and flags of `k3s [flags] server|agent [flags]`, also behind `env`, `nice` or `sh -c`."""
    pieces = [service.program, *service.arguments.split(" ")]
    variables = environment if service.expands_variables else None
    for index, piece in enumerate(pieces[:-1]):
        if PurePath(piece).name in _SHELLS and re.fullmatch(r"-[a-z]*c[a-z]*", pieces[index + 1]):
            # The script is one argument, so the quotes within it are still there.
            script = _substitute(" ".join(pieces[index + 2 :]), variables)
            if found := _invocation(_expand(_split(script), environment)):
                return found
    return _invocation(_rejoin_paths(_expand(pieces, variables), exists))


def _invocation(words: list[str]) -> tuple[str, list[str]] | None:
    for start in (index for index, word in enumerate(words) if "k3s" in PurePath(word).name):
        rest = words[start + 1 :]
        for index, word in enumerate(rest):
            if word in _SUBCOMMANDS:
                return word, rest[:index] + rest[index + 1 :]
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


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # an unclosed quote, which systemd lets pass in a variable
        return [word.strip("\"'") for word in text.split()]
