"""A folder of results that also holds what DLIO and mlpstorage would have left in it."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from raydlio.compat.dlio.files import config_files, drop_unset, figure_files, override_texts
from raydlio.compat.dlio.log import DATAGEN_END, LOG_FILE, run_log
from raydlio.config.environment import Environment
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.result import Result
from raydlio.metrics.hosts import HostFacts
from raydlio.results.base import Record
from raydlio.results.folder import ResultsFolder, has_results
from raydlio.results.outside import DataRead


@dataclass(frozen=True, kw_only=True)
class MlpstorageCall:
    """The command, as mlpstorage's metadata file records it."""

    benchmark: str
    command: str
    model: str
    args: Mapping[str, Any]
    """Flags that hold no secret."""


@dataclass(frozen=True, kw_only=True)
class FolderLayout:
    """Where the imitated tool puts a run's files."""

    parent: str
    exact: bool = False
    """Use `parent` itself if no other run has it, in place of a folder named after the time."""
    config_name: str
    config_folder: str | None = "dlio_config"
    mlpstorage: MlpstorageCall | None = None


class DlioFolder(ResultsFolder):
    def __init__(
        self,
        layout: FolderLayout,
        workload: Workload,
        environment: Environment,
        read: Iterable[DataRead] = (),
    ) -> None:
        is_used = functools.partial(_is_used, layout.config_folder)
        super().__init__(
            layout.parent, "", environment, exact=layout.exact, is_used=is_used, read=read
        )
        self._layout, self._workload, self._redact = layout, workload, environment.redact
        self._claimed_at = datetime.now()

    def save(self, result: Record) -> None:
        super().save(result)
        assert isinstance(result, Result | CheckpointResult)
        self.describe(
            result.plan.ranks,
            result.status,
            log=run_log(result, self._workload),
            hosts=result.hosts,
            verification=result.rules.category.lower(),
        )
        for name, text in figure_files(result, self._workload):
            self.write(name, text.encode())

    def describe(
        self,
        ranks: int,
        status: str,
        *,
        log: str | None = None,
        hosts: Sequence[HostFacts] = (),
        verification: str | None = None,
    ) -> None:
        """Write all but the figures: the config, the log and mlpstorage's metadata."""
        layout, call = self._layout, self._layout.mlpstorage
        texts = {} if log is None else {LOG_FILE: self._redact(log)}
        if log is not None and layout.config_folder:
            files = config_files(self._workload, layout.config_name, self.path)
            texts |= {f"{layout.config_folder}/{name}": text for name, text in files}
        if call:
            if log is not None:  # mlpstorage keeps DLIO's output, which is a copy of the log.
                prefix = f"{call.benchmark}_{call.command}"
                texts |= {f"{prefix}.stdout.log": "", f"{prefix}.stderr.log": texts[LOG_FILE]}
            metadata = self._metadata(call, ranks, hosts)
            metadata |= {"status": status, "verification": verification}
            texts[metadata["metadata_filename"]] = json.dumps(metadata, indent=2)
        for name, text in texts.items():
            self.write(name, text.encode(errors="backslashreplace"))

    def _metadata(
        self, call: MlpstorageCall, ranks: int, hosts: Sequence[HostFacts]
    ) -> dict[str, Any]:
        """Under the names of both v2 and v3."""
        stamp = self.path.rpartition("/")[2]
        name = f"{call.benchmark}_{stamp}_metadata.json"
        parameters = drop_unset(self._workload.to_dict())
        overrides = override_texts(self._workload)
        return {
            "benchmark_type": call.benchmark,
            "model": call.model,
            "command": call.command,
            "accelerator": self._workload.accelerator or call.args.get("accelerator_type"),
            "num_processes": ranks,
            "args": dict(call.args),
            "run_datetime": stamp,
            "runtime": (datetime.now() - self._claimed_at).total_seconds(),
            "run_result_output": self.path,
            "result_dir": self.path,
            "metadata_filename": name,
            "metadata_file_path": f"{self.path}/{name}",
            "config_file": f"{self._layout.config_name}.yaml",
            "params_dict": overrides,
            "override_parameters": overrides,
            "combined_params": parameters,
            "parameters": parameters,
            "cluster_information": {
                "num_hosts": len(hosts),
                "total_memory_bytes": sum(host.mlperf_memory_bytes for host in hosts),
                "total_cores": sum(host.cpus for host in hosts),
            }
            if hosts
            else None,
        }


def _is_used(config_folder: str | None, folder: str) -> bool:
    """A run may replace the log and the config that raydlio's datagen left in the folder."""
    names, log = set(os.listdir(folder)), Path(folder, LOG_FILE)
    if LOG_FILE in names and log.is_file() and log.read_bytes().endswith(DATAGEN_END.encode()):
        names -= {LOG_FILE, config_folder}
    has_figures = any(name.endswith(("_output.json", "per_epoch_stats.json")) for name in names)
    return has_results(folder) or has_figures or bool(names & {LOG_FILE, config_folder})
