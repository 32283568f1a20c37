"""What each host reports about itself and its storage."""

from dataclasses import dataclass, field

# Some kilobytes a host: too much for the result.json of a thousand hosts.
_NOT_IN_JSON = {"json": False}


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    name: str
    hostname: str
    address: str
    ranks: int
    cpus: int
    memory_bytes: int
    """This and `cpus` are the container's, where it has less than the machine."""
    kernel: str
    python: str
    raydlio: str
    processor: str = ""
    cpu_limit: float | None = None
    """The cgroup's quota, in CPUs."""
    memory_limit_bytes: int | None = None
    machine_memory_bytes: int | None = None
    cpuinfo: dict[str, str] = field(
        default_factory=dict, repr=False, compare=False, metadata=_NOT_IN_JSON
    )
    """/proc/cpuinfo's last CPU."""
    meminfo: dict[str, str] = field(
        default_factory=dict, repr=False, compare=False, metadata=_NOT_IN_JSON
    )
    """/proc/meminfo when the ranks started."""

    @property
    def mlperf_memory_bytes(self) -> int:
        """The machine's, even in a container: mlpstorage and DLIO read /proc/meminfo."""
        return self.machine_memory_bytes or self.memory_bytes


@dataclass(frozen=True, kw_only=True)
class StorageFacts:
    """A location, as some hosts see it."""

    location: str
    hosts: tuple[str, ...] = ()
    filesystem: str
    """Such as ext4, nfs4 or fuse.s3fs; for a URI, its scheme."""
    source: str = ""
    """The device or the export that is mounted."""
    mount_point: str = ""
    mount_options: str = ""
    endpoints: tuple[str, ...] = ()
    """An object store's servers. Empty for the cloud provider's default."""
    capabilities: dict[str, bool] | None = None
    """Known only for a location that the run wrote to."""
