"""The servers that packages come from. An address may hold a password, which no message or file may repeat."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPResponse
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import HTTPBasicAuthHandler, HTTPPasswordMgrWithPriorAuth, Request, build_opener

from gemmrepro.errors import InputError

TIMEOUT_S = 120


@dataclass(frozen=True)
class Server:
    variable: str
    default: str

    @property
    def private_url(self) -> str:
        """With the user and password, for a client that logs in by itself."""
        return self._parts().geturl()

    @property
    def url(self) -> str:
        parts = self._parts()
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    def open(self, url: str, headers: dict[str, str]) -> HTTPResponse:
        """The password goes to this server alone, even where a link or a redirection leads to another."""
        parts, passwords = self._parts(), HTTPPasswordMgrWithPriorAuth()
        if parts.username is not None:
            root = f"{parts.scheme}://{urlsplit(self.url).netloc}/"
            user, password = unquote(parts.username), unquote(parts.password or "")
            passwords.add_password(None, root, user, password, is_authenticated=True)
        opener = build_opener(HTTPBasicAuthHandler(passwords))
        response: HTTPResponse = opener.open(Request(url, headers=headers), timeout=TIMEOUT_S)
        return response

    def _parts(self) -> SplitResult:
        with suppress(ValueError):  # whose message may quote the password
            parts = urlsplit((os.environ.get(self.variable) or self.default).strip().rstrip("/"))
            # A `/` or `#` in a password ends the host's name early, and the password's start is then taken for a port.
            if parts.scheme in ("http", "https", "file") and parts.port != 0:
                return parts
        raise InputError(
            f"{self.variable} is not an address such as https://user:password@host/path. "
            "In a password, write `/` as %2F, `#` as %23 and `?` as %3F."
        )


CONDA = Server("CONDA_CHANNEL_ALIAS", "https://conda.anaconda.org")
PYPI = Server("PIP_INDEX_URL", "https://pypi.org/simple")


def without_secrets(message: object) -> str:
    """Another program's message, without the logins and conda tokens of any address in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", str(message))
    return re.sub(r"(://[^/\s]+)/t/[^/\s]+", r"\1", text)
