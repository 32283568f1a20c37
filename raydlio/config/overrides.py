"""The words after `--params`, in the spellings of mlpstorage and of Hydra."""

import re
from collections import deque
from collections.abc import Sequence

from raydlio.errors import ConfigError

_KEY = re.compile(r"\+{0,2}(?:workload\.)?([a-z_][\w.-]*)", re.IGNORECASE | re.ASCII)
_NEXT_PAIR = r"\+{0,2}[A-Za-z_]+\.[\w.]+="
_KEYS_WITHOUT_SECTION = ("framework", "model")
_HINT = "Write key=value, such as dataset.num_files_train=1000."


def parse_params(words: Sequence[str]) -> dict[str, str]:
    """`key=value` and `key value`, for `Workload.override`. A key's last value wins."""
    # A script that quotes "$PARAMS" passes several pairs as one word.
    rest = deque(
        part
        for word in ([words] if isinstance(words, str) else words)
        for part in re.split(rf"(?<![\s,])[\s,]+(?={_NEXT_PAIR})", word.strip())
    )
    params: dict[str, str] = {}
    while rest:
        word = rest.popleft()
        if not word:
            continue
        spelt, *values = re.split(r"\s*=\s*|\s+", word, maxsplit=1)
        match = _KEY.fullmatch(spelt)
        if not match or not (values or "." in match[1] or match[1] in _KEYS_WITHOUT_SECTION):
            # The word is not shown: it may be the second half of a secret.
            place = f"The parameter after {list(params)[-1]}" if params else "The first parameter"
            raise ConfigError(f"{place} is not key=value", f"{_HINT} Quote a value with spaces.")
        key = match[1]
        if not values and rest and rest[0] == "=":
            rest.popleft()
        if not values and (not rest or re.match(_NEXT_PAIR, rest[0])):
            raise ConfigError(f"The parameter {key} has no value", _HINT)
        params.pop(key, None)
        params[key] = _unquoted(values[0] if values else rest.popleft())
    return params


def _unquoted(value: str) -> str:
    """Hydra's users quote a value twice, once for the shell and once for Hydra."""
    return value[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", value) else value
