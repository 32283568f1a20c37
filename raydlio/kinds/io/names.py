"""The tests, and the operations that the metadata test is made of."""

from typing import Literal

Test = Literal["write", "read", "randread", "mixed", "metadata"]
TESTS: tuple[Test, ...] = ("write", "read", "randread", "mixed", "metadata")
"""In the order in which they run."""
IN_BYTES: tuple[Test, ...] = ("read", "write", "mixed")
"""Those whose rates people give in bytes a second. The others' are in operations."""
READS: tuple[Test, ...] = ("read", "randread")

ON_OBJECTS = {"create": "put", "stat": "head", "open": "get", "list": "list", "delete": "delete"}
"""The metadata operations in their order, each with its name on an object store."""
ON_FILES = {of_objects: name for name, of_objects in ON_OBJECTS.items()}


def test_of(name: str) -> str:
    """The test that measures this test or operation."""
    return "metadata" if name in ON_OBJECTS or name in ON_FILES else name
