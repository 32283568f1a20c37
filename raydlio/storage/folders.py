"""Making folders on a filesystem whose clients remember which names they did not find."""

import os


def make_folders(path: str) -> None:
    """As `os.makedirs`, but it also finds a folder that another host has just made."""
    if os.path.isdir(path):
        return
    make_folders(parent := os.path.dirname(os.path.abspath(path)))
    try:
        os.mkdir(path)
    except FileExistsError:
        with os.scandir(parent) as entries:  # Listing it makes the client look again.
            next(entries, None)
        if os.path.lexists(path) and not os.path.isdir(path):
            raise
