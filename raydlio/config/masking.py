"""Keeps secrets out of what is shown or saved."""

import re
from dataclasses import dataclass

MASK = "***"

# Up to the URL's last `@`: a password may hold slashes, commas and `@` itself.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/:]*:(?:(?!://)\S)*|[^\s/]*)@")


@dataclass(frozen=True)
class Hidden:
    """A secret in a recorded command. It is written as `before`, and then a shell variable."""

    name: str
    before: str = ""


def has_secret_url(text: str) -> bool:
    """One with a password, or with a query, which may be a signature."""
    return bool(userinfo_in(text) or re.search(r"://\S*\?\S*=", text))


def has_userinfo(url: str) -> bool:
    """Of one URL, in which a space ends nothing."""
    return bool(_USERINFO.search("".join(url.split())))


def userinfo_in(text: str) -> list[str]:
    """The `user:password` of each URL in the text."""
    return [found.removesuffix("@") for found in _USERINFO.findall(text)]


def strip_userinfo(text: str) -> str:
    return _USERINFO.sub("", text)
