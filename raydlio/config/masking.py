"""Keeps secrets out of what is shown or saved."""

import re

MASK = "***"

# Up to the last `@`: a secret key may hold slashes, and may hold `@` itself.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/,:]*:[^\s,]*|[^\s/,]*)@")


def userinfo_in(text: str) -> list[str]:
    """The `user:password` of each URL in the text."""
    return [found.removesuffix("@") for found in _USERINFO.findall(text)]


def strip_userinfo(text: str) -> str:
    return _USERINFO.sub("", text)
