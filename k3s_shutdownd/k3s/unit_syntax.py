"""The syntax of unit and environment files: systemd.syntax(7), systemd.service(5) and systemd.exec(5)."""

import re
import shlex
from collections.abc import Iterator, Mapping

_COMMENT_LINE = re.compile(r"^[ \t]*[#;].*\n?", re.MULTILINE)
_QUOTED = r"""'[^']*'|"(?:\\[\s\S]|[^"\\])*\""""
# Quotes count only at the start of a value; dash writes an apostrophe as '"'"'.
_VARIABLE = re.compile(rf"^[ \t]*(\w+)[ \t]*=[ \t]*((?:{_QUOTED})*)((?:\\[\s\S]|[^\\\n])*)", re.MULTILINE)


def service_directives(text: str) -> Iterator[tuple[str, str]]:
    """The assignments in a unit file's [Service] section."""
    section = ""
    for line in _COMMENT_LINE.sub("", text + "\n").replace("\\\n", " ").split("\n"):
        key, equals, value = line.strip().partition("=")
        if key.startswith("["):
            section = key
        elif equals and section == "[Service]":
            yield key.strip(), value.strip()


def expand_specifiers(text: str, unit: str) -> str:
    stem = unit.removesuffix(".service")
    prefix, _, instance = stem.partition("@")
    names = {"n": unit, "N": stem, "p": prefix, "j": prefix.rpartition("-")[2], "i": instance}
    names |= {"I": instance.replace("-", "/"), "P": prefix.replace("-", "/"), "J": names["j"]}
    directories = {"E": "/etc", "S": "/var/lib", "C": "/var/cache", "L": "/var/log", "t": "/run", "h": "/root"}
    specifiers = {**names, **directories, "%": "%"}
    return re.sub(r"%(.)", lambda match: specifiers.get(match[1], match[0]), text)


def split_words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escapedquotes = "\"'"  # unlike in a shell, a backslash escapes within single quotes too
    try:
        return list(lexer)
    except ValueError:
        # An unclosed quote. k3s may have started before that edit, so make the most of it.
        return [word.strip("\"'") for word in text.split()]


def command_line(exec_start: str, environment: Mapping[str, str]) -> list[str]:
    """The program and its arguments, as systemd would run them."""
    program, *arguments = split_words(exec_start) or [""]
    path = program.lstrip("@-:+!|")
    prefixes = program.removesuffix(path)
    if "@" in prefixes:  # the first argument is the name to run under
        arguments = arguments[1:]
    if ":" in prefixes:
        return [path, *arguments]
    return [path, *(word for argument in arguments for word in _expand_variables(argument, environment))]


def environment_file(text: str) -> dict[str, str]:
    return {
        name: "".join(_unquote(part) for part in re.findall(_QUOTED, quoted)) + _unescape(bare.rstrip(), ".")
        for name, quoted, bare in _VARIABLE.findall(text)
    }


def _expand_variables(word: str, environment: Mapping[str, str]) -> list[str]:
    if whole_word := re.fullmatch(r"\$(\w+)", word):
        return split_words(environment.get(whole_word[1], ""))
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda match: environment.get(match[1], "") if match[1] else "$", word)]


def _unquote(text: str) -> str:
    return text[1:-1] if text.startswith("'") else _unescape(text[1:-1], r'["\\`$]')


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
