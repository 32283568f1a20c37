"""Folders on a network filesystem, whose clients cache which names exist and which do not."""

import os


def make_folders(path: str) -> None:
    """As `os.makedirs`, but also where another host has just made or removed one of them."""
    parent = os.path.dirname(os.path.abspath(path))
    try:
        try:
            os.mkdir(path)
        except FileNotFoundError:
            make_folders(parent)
            os.mkdir(path)
    except OSError as error:
        if isinstance(error, FileExistsError) and not os.path.lexists(path):
            look_again(parent)
        elif not os.path.isdir(path):
            raise


def look_again(folder: str) -> None:
    """Listing a folder makes the client ask its server about the names in it."""
    with os.scandir(folder) as entries:
        for _ in entries:
            pass
