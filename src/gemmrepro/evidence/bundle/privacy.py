"""Take this user's and this machine's names out of text that is about to be published."""

import getpass
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from gemmrepro.backends.base import is_secret

REMOVED = "removed"

_HOME = "/home/user"
_ANONYMOUS = {"root", "user", "admin", "ubuntu", "runner", "localhost", "localdomain", "cuda", "test"}
_SHORTEST_VALUE = 8  # a shorter one, such as `1` or `C.UTF-8`, tells nothing and turns up by chance


def names_in(text: str) -> list[str]:
    return [name for name in _names() if re.search(_word(name), text, re.IGNORECASE)]


def without_homes(text: str) -> str:
    homes = [r"/(?:home|Users)/[\w.@-]+"]
    if len(Path.home().parts) > 1:  # a container's home may be the root
        homes.append(re.escape(str(Path.home())))
    return re.sub(rf"(?<![\w.])(?:{'|'.join(reversed(homes))})(?![\w.@-])", _HOME, text)


def source_text(text: str) -> str:
    """A case or a user's code. Outside comments a name may be meant, or be a variable, so there it stays."""
    return re.sub(r"(?m)(?:^|(?<=\s))(?:#(?!\s*(?:define|include|if))|//).*", _in_comment, without_homes(text))


def message(text: str) -> str:
    """A log or a reason, in which a program may have printed anything."""
    if not text:
        return text
    for value in sorted({v for v in os.environ.values() if len(v) >= _SHORTEST_VALUE}, key=lambda v: (-len(v), v)):
        text = re.sub(_word(value), REMOVED, text)

    def setting(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}{REMOVED}" if match[1] in os.environ or is_secret(match[1]) else match[0]

    text = re.sub(r"""\b([A-Z][A-Z0-9_]{2,})(=|['"]: ['"])[^\s'"]+""", setting, text)
    return _without_names(re.sub(r"\b[\w.-]+@[\w-]+(\.[\w-]+)*", "user@host", without_homes(text)))


def _in_comment(match: re.Match[str]) -> str:
    return _without_names(match[0])


def _without_names(text: str) -> str:
    for name in _names():
        text = re.sub(_word(name), REMOVED, text, flags=re.IGNORECASE)
    return text


def _names() -> list[str]:
    names = {platform.node(), platform.node().partition(".")[0], Path.home().name}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return sorted((n for n in names if len(n) > 2 and n.lower() not in _ANONYMOUS), key=lambda n: (-len(n), n))


def _word(text: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"
