"""mlpstorage's training and checkpointing commands, of v2 and of v3, as requests."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from raydlio.compat import flags
from raydlio.compat.dlio.folder import FolderLayout, MlpstorageCall
from raydlio.compat.execution import execute, preview
from raydlio.compat.mlpstorage import places
from raydlio.compat.mlpstorage.datasize import (
    named_host_count,
    show_checkpoint_size,
    show_dataset_size,
)
from raydlio.compat.mlpstorage.rules import Edition
from raydlio.compat.mlpstorage.verbs import MODES, CommandWords, refuse_lacking
from raydlio.compat.request import ToolRequest
from raydlio.config.flags import given_flags
from raydlio.config.locations import NULL, checkpoint_location, data_location
from raydlio.config.parser import Parser, verb_first
from raydlio.config.presets import is_mlperf, presets
from raydlio.config.workload import Workload
from raydlio.dataset.files import default_processes
from raydlio.errors import UsageError
from raydlio.kinds.checkpoint.choice import full_ranks
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.launch.options import Launch
from raydlio.output.printing import note
from raydlio.results.rules import Category
from raydlio.runner.hosts import stated_memory_bytes
from raydlio.runner.settings import RunSettings

VERBS = {
    "training": ("datasize", "datagen", "run", "configview"),
    "checkpointing": ("datasize", "run", "configview"),
}
_PROTOCOLS = ("file", "object")
_V3_ACCELERATOR = "b200"
_V3_USAGE = """\
%(prog)s training MODEL datasize|datagen|run|configview file|object [FLAGS]
       %(prog)s checkpointing MODEL datasize|run|configview file|object [FLAGS]
       %(prog)s kvcache datasize|run [FLAGS]"""
_DESCRIPTION = """\
mlpstorage's command, on Ray. With `object`, the data is in the BUCKET that .env names.
The flags that only MPI and DLIO need are accepted and ignored."""
# Flags that may hold a secret, or that the metadata has in another form.
_NOT_RECORDED = ("env", "params", "unused", "address")


def main(first: str, words: Sequence[str]) -> int:
    if first in MODES and "kvcache" in verb_first(words)[:1]:
        from raydlio.compat.mlpstorage import kvcache_command

        return kvcache_command.main(first, verb_first(words)[1:])
    command, arguments = read_command(first, words)
    if command.verb == "datasize" and command.is_training:
        _drop_hosts_if_too_few(arguments)
    request = translate(command, arguments)
    if command.verb == "datasize":
        show_size = show_dataset_size if command.is_training else show_checkpoint_size
        show_size(request, command, arguments)
        return 0
    if command.verb == "configview" or arguments.what_if:
        preview(request, arguments.json, with_config=command.verb == "configview")
        return 0
    return execute(request, arguments.json, loops=arguments.loops, strict=arguments.strict)


def read_command(first: str, words: Sequence[str]) -> tuple[CommandWords, Namespace]:
    mode = first if first in MODES else None
    if mode and words:
        refuse_lacking(words[0])  # Before its flags, which are unknown here.
    usage = _V3_USAGE if mode else f"%(prog)s {'|'.join(VERBS[first])} --model MODEL [FLAGS]"
    parser = flags.benchmark_parser(first, usage, _DESCRIPTION)
    arguments, rest = flags.parse(parser, words, typed_wins=bool(mode))
    benchmark = _choice(parser, rest, tuple(VERBS)) if mode else first
    verbs = VERBS[benchmark]
    if mode and len(rest) > 1 and rest[0] not in verbs and rest[1] not in _PROTOCOLS:
        model = rest.pop(0)
        if arguments.model not in (None, model):
            parser.error(f"the model is given as both {model} and {arguments.model}")
        arguments.model = model
    verb = _choice(parser, rest, verbs)
    protocol = "object" if arguments.object else "file" if arguments.file else None
    is_stray = arguments.hosts and rest and rest[0] not in _PROTOCOLS
    if mode and not is_stray and (rest or not (protocol or verb == "datasize")):
        protocol = _choice(parser, rest, _PROTOCOLS)
    if rest:  # It is not shown, since it may be the second half of a secret.
        parser.error(f"a stray word follows `{protocol or verb}`; write --hosts a b or --hosts=a,b")
    if arguments.model is None:
        parser.error("no model is given")
    if mode and benchmark == "checkpointing" and not arguments.accelerator_type:
        arguments.accelerator_type = _V3_ACCELERATOR
        if verb == "run":
            note(f"v3 wants --accelerator-type, so the run is recorded as {_V3_ACCELERATOR}.")
    return CommandWords(mode=mode, benchmark=benchmark, verb=verb, protocol=protocol), arguments


def translate(command: CommandWords, arguments: Namespace) -> ToolRequest:
    preset = _preset(command, arguments)
    model, launch = str(preset.preset_name), RunSettings(**given_flags(arguments, Launch))
    settings = _storage_defaults(command, arguments)
    workload = preset.override(settings).override(arguments.params)
    workload = workload.override(_overriding_settings(command, arguments, workload))
    if command.benchmark == "checkpointing":
        workload = CheckpointSettings(
            workload,
            num_checkpoints_write=arguments.num_checkpoints_write,
            num_checkpoints_read=arguments.num_checkpoints_read,
            subset=arguments.subset,
        ).chosen
    _check_protocol(command, workload)
    suffix = "datagen" if command.verb == "datagen" else preset.accelerator
    recorded = {name: each for name, each in vars(arguments).items() if name not in _NOT_RECORDED}
    recorded |= {"mode": command.mode, "program": command.benchmark, "command": command.verb}
    return ToolRequest(
        workload=workload,
        ranks=_ranks(command, arguments, launch, workload),
        launch=launch,
        layout=FolderLayout(
            parent=places.results_parent(
                arguments, command.mode, command.benchmark, model, command.verb
            ),
            config_name="_".join(filter(None, [model.replace("-", "_"), suffix])),
            mlpstorage=MlpstorageCall(
                benchmark=command.benchmark, command=command.verb, model=model, args=recorded
            ),
        ),
        host_memory_gib=arguments.client_host_memory_in_gb,
        overwrite=arguments.overwrite,
        required=_required_category(command, arguments),
        edition=_edition(command, arguments, launch, workload),
    )


def _edition(
    command: CommandWords, arguments: Namespace, launch: Launch, workload: Workload
) -> Edition:
    hosts = named_host_count(launch)
    return Edition(
        version=3 if command.mode else 2,
        accelerator=workload.accelerator or (arguments.accelerator_type or "").strip().lower(),
        typed_keys=tuple(key.lstrip("+").removeprefix("workload.") for key in arguments.params),
        declares_subset=workload.checkpoint.mode == "subset",
        stated_memory_bytes=stated_memory_bytes(arguments.client_host_memory_in_gb, hosts) or 0,
        skips_filesystem_gate=arguments.skip_fs_separation_gate,
        tested_folder=arguments.data_dir if command.is_training else arguments.checkpoint_folder,
        results_folder=arguments.results_dir,
    )


def _choice(parser: Parser, words: list[str], choices: Sequence[str]) -> str:
    word = words.pop(0) if words else None
    if word is None or word not in choices:
        found = "" if word is None else f", not {word.partition('=')[0][:40]!r}"
        parser.error(f"expected {' or '.join(choices)}{found}")
    return word


def _preset(command: CommandWords, arguments: Namespace) -> Workload:
    # v3 names an accelerator for checkpoints too, but only the rules use it.
    is_unused = command.mode and command.benchmark == "checkpointing"
    preset = Workload.preset(arguments.model, None if is_unused else arguments.accelerator_type)
    is_published = is_mlperf(str(preset.preset_name))
    if preset.workflow.train != command.is_training or not is_published:
        kind = "training" if command.is_training else "checkpoint"
        models = dict.fromkeys(
            each.model for each in presets() if each.kind == kind and each.mlperf
        )
        raise UsageError(
            f"{preset.preset_name} is not a {command.benchmark} model",
            f"Choose one of {', '.join(models)}.",
        )
    if arguments.accelerator_type or not preset.workflow.train:
        return preset
    if command.verb in ("datasize", "run"):
        raise UsageError("--accelerator-type is missing", "See `raydlio presets` for the types.")
    # The other verbs need no accelerator, but v3's dataset is that of a v3 accelerator.
    types = [each.accelerator for each in presets() if each.model == preset.preset_name]
    is_v3 = command.mode and _V3_ACCELERATOR in types
    return Workload.preset(arguments.model, _V3_ACCELERATOR if is_v3 else preset.accelerator)


def _storage_defaults(command: CommandWords, arguments: Namespace) -> dict[str, str]:
    """Workload keys that --params may override."""
    if command.protocol != "object":
        return {"storage.storage_type": "direct_fs"} if arguments.o_direct else {}
    if arguments.o_direct:
        raise UsageError("--o-direct cannot go with `object`", "Use `file`, or leave it out.")
    return places.object_settings(arguments)


def _overriding_settings(
    command: CommandWords, arguments: Namespace, workload: Workload
) -> dict[str, Any]:
    """Workload keys that override --params."""
    model, folder = str(workload.preset_name), arguments.checkpoint_folder
    settings: dict[str, Any] = {}
    if command.benchmark == "checkpointing":
        if arguments.deepspeed_zero_level is not None:
            settings["model.parallelism.zero_stage"] = arguments.deepspeed_zero_level
        is_placed = folder is not None or "checkpoint.checkpoint_folder" in workload.overrides
        if command.verb == "run" and not is_placed:
            raise UsageError("--checkpoint-folder is missing", "Name the storage to test with it.")
    else:
        if arguments.data_dir is not None:
            settings["dataset.data_folder"] = places.data_folder(arguments.data_dir, model)
        if command.verb == "datagen":
            flow = {"generate_data": True, "train": False, "evaluation": False, "checkpoint": False}
            return settings | {"workflow": flow}
        is_v2_unet3d = not command.mode and model == "unet3d"
        if is_v2_unet3d and "workflow.checkpoint" not in workload.overrides:
            epochs, first = workload.train.epochs, workload.checkpoint.checkpoint_after_epoch
            if folder is not None and epochs >= first:
                settings["workflow.checkpoint"] = True
            elif folder is None and command.verb == "run":
                note("unet3d saves no checkpoint, since --checkpoint-folder is not given.")
    key = "checkpoint.checkpoint_folder"
    place = workload.overrides.get(key) if folder is None else places.under(folder, model)
    if place and command.protocol == "object" and place.startswith(("/", "~")):
        settings[key] = f"file://{place}"  # A path on a filesystem, and no key in the bucket.
    elif folder is not None:
        settings[key] = place
    return settings


def _check_protocol(command: CommandWords, workload: Workload) -> None:
    """A run must not quietly measure another kind of storage than its command names."""
    folder = (
        workload.dataset.data_folder
        if command.is_training
        else workload.checkpoint.checkpoint_folder
    )
    has_bucket = "://" in folder or "storage.storage_root" in workload.overrides
    if command.protocol == "object" and not has_bucket:
        raise UsageError(
            "`object` needs a bucket, and BUCKET is not set",
            "Put BUCKET=NAME in .env or export it, or give the location as s3://bucket/prefix.",
        )
    location = data_location(workload) if command.is_training else checkpoint_location(workload)
    if command.protocol == "file" and location.is_object:
        raise UsageError(f"the command says `file`, but {location.uri} is not one", "Say `object`.")
    # mlpstorage's own way to send `object` to a filesystem is STORAGE_URI_SCHEME.
    is_meant = workload.storage.storage_options.uri_scheme in ("file", "direct")
    if command.protocol == "object" and not (
        location.is_object or location.uri == NULL or is_meant
    ):
        flag = "--data-dir" if command.is_training else "--checkpoint-folder"
        raise UsageError(
            f"the command says `object`, but {flag} gives {location.uri}, on a filesystem",
            "Say `file`, or give a prefix in the bucket, with no slash in front.",
        )


def _ranks(command: CommandWords, arguments: Namespace, launch: Launch, workload: Workload) -> int:
    names = ["num_accelerators", "max_accelerators", "num_processes"]
    default = None
    if command.benchmark == "checkpointing":
        own, default = "num_processes", full_ranks(workload)
    elif command.verb == "datagen":
        own, default = "num_processes", default_processes(launch)
    else:
        own = "max_accelerators" if command.verb == "datasize" else "num_accelerators"
    given = (getattr(arguments, name) for name in (own, *names))
    asked = next((count for count in given if count is not None), None)
    return launch.ranks(asked, f"--{own.replace('_', '-')}", default)


def _drop_hosts_if_too_few(arguments: Namespace) -> None:
    """Given the memory, mlpstorage sizes for --num-client-hosts, whichever hosts are named."""
    if arguments.client_host_memory_in_gb and arguments.num_client_hosts and arguments.hosts:
        launch = Launch(hosts=arguments.hosts)
        if launch.names_each_host and len(launch.named_hosts) < arguments.num_client_hosts:
            arguments.hosts = None


def _required_category(command: CommandWords, arguments: Namespace) -> Category:
    if not arguments.strict:
        return "INVALID"
    if command.mode == "closed" or arguments.closed:
        return "CLOSED"
    return "OPEN" if command.mode == "open" or arguments.open else "INVALID"
