"""Runs `slimerl doctor`: checks the machines and, given a job's flags, proves that job's layout on them."""

import asyncio
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from slimerl.cluster.connection import joined, private_cluster, shared_hardware
from slimerl.cluster.preflight import DeviceReport, free_disk
from slimerl.compat.flags import parse
from slimerl.config.flags import split_flags
from slimerl.config.hub import local_folder
from slimerl.config.options import Config
from slimerl.launch import event_loop
from slimerl.launch.doctor.report import Report, print_devices, print_machines, print_options, row
from slimerl.launch.doctor.small_config import SmallModel, shrink
from slimerl.launch.doctor.trial import kept_options, left_out, make_trial
from slimerl.launch.job import allow_many_sockets
from slimerl.launch.list_layouts import with_placeholders
from slimerl.launch.preview import Preview
from slimerl.launch.sandbox_check import require_sandbox
from slimerl.plan.describe import describe, fits, shortage
from slimerl.plan.hardware import GIB, Hardware, this_machine
from slimerl.plan.plan import Plan, ProcessSettings, Reservation, dtype_on
from slimerl.sandbox import SandboxError, check_sandbox
from slimerl.system.files import writing
from slimerl.system.secrets import remember_options
from slimerl.system.signals import raising_at_sigterm
from slimerl.tracking import console
from slimerl.types.errors import UsageError, log

PREFIX = "slimerl-doctor-"


def doctor(argv: list[str], asynchronous: bool = False) -> None:
    """Print the report, and raise if a check fails."""
    console.configure(None)
    for_a_job = bool({"hf-checkpoint", "config"} & split_flags(argv).keys())
    config = parse(argv, {} if for_a_job else {"hf_checkpoint": "none"})
    remember_options(config.flat() | config.server_settings() | config.plugin_values)
    _try_sandbox(config)
    saved = Path(config.checkpoint.save or ".").resolve()
    row("disk", f"{free_disk(saved) / GIB:.0f} GiB free at {saved}")

    with contextlib.ExitStack() as stack:
        hardware = this_machine()
        address = config.cluster.ray_address or os.environ.get("RAY_ADDRESS")
        if address:
            stack.enter_context(joined(address))
            hardware = shared_hardware()
        print_machines(hardware)
        if for_a_job:
            _check_job(config, hardware, asynchronous or bool(config.weights.max_weight_staleness))
        else:
            _check_machines(config, hardware)


def _check_job(config: Config, hardware: Hardware, asynchronous: bool) -> None:
    preview = Preview(with_placeholders(config), asynchronous)
    if preview.plan and preview.hardware == hardware:
        config = preview.config
        plan = preview.plan
    else:
        config, plan = preview.plan_for(hardware)
    print_options(config, kept_options() | {"max_tokens_per_gpu"})
    log.info(describe(plan))
    if not fits(plan, hardware):
        raise UsageError(shortage(plan, hardware))
    if parts := left_out(plan):
        row("not checked", "; ".join(parts))
    if config.debug.dry_run or not plan.reservation.slots:
        return

    report = Report()
    _run_trial(config, plan, hardware, report)
    report.raise_if_failed()
    row("ok", "every check passed")


def _run_trial(config: Config, plan: Plan, hardware: Hardware, report: Report) -> None:
    """Write the small model, and run the trial. Afterwards only its logs are left."""
    source = local_folder(config.model.hf_checkpoint, weights=False)
    small = shrink(json.loads((source / "config.json").read_bytes()), plan)
    row("small model", _describe_model(small))
    folder = Path(tempfile.mkdtemp(prefix=PREFIX)).resolve()
    console.configure(folder / "logs" / "driver.log")
    allow_many_sockets()
    with raising_at_sigterm(), contextlib.ExitStack() as stack:
        disk = stack.enter_context(_disk_transport_folder(config, folder))
        trial = make_trial(config, plan, hardware, small, folder=folder, disk=disk)
        stack.enter_context(_cluster(plan.reservation, hardware, folder / "logs"))
        # These import torch, which is slow, and Ray, which reads its settings at that moment.
        from slimerl.launch.doctor.proof import prove
        from slimerl.launch.doctor.random_model import write_checkpoint

        model = Path(trial.config.model.hf_checkpoint)
        stack.callback(shutil.rmtree, model, ignore_errors=True)
        write_checkpoint(small, plan, source, model)
        proof = prove(trial, hardware, folder, report)
        event_loop.run(proof, blocked_limit=config.faults.rollout_timeout, may_exit=True)


def _describe_model(small: SmallModel) -> str:
    model = small.architecture
    text = f"{model.parameters / 1e6:.1f}M random parameters, {model.layers} layers of width {model.hidden}"
    if model.experts:
        text += f", {model.experts} experts"
    return text


@contextlib.contextmanager
def _disk_transport_folder(config: Config, scratch: Path) -> Iterator[Path]:
    """Yield a new folder on the file system that the job's disk transport would use, and remove it."""
    if config.weights.update_weight_transport != "disk":
        yield scratch / "weights"
        return
    run_dir = Path(config.tracking.run_dir or "runs").resolve()
    wanted = Path(config.weights.update_weight_disk_dir or run_dir.parent).resolve()
    nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
    with writing(nearest):
        temporary = tempfile.TemporaryDirectory(prefix=PREFIX, dir=nearest, ignore_cleanup_errors=True)
    with temporary as folder:
        yield Path(folder)


def _cluster(
    reservation: Reservation, hardware: Hardware, logs: Path
) -> contextlib.AbstractContextManager[None]:
    """Start a private cluster, unless the doctor has joined a shared one."""
    if hardware.shared:
        return contextlib.nullcontext()
    return private_cluster(len(reservation.slots), hardware.gpus, logs / "ray.log")


def _check_machines(config: Config, hardware: Hardware) -> None:
    reservation = _reserve_everything(config, hardware)
    logs = Path(tempfile.mkdtemp(prefix=PREFIX))
    with _cluster(reservation, hardware, logs):
        findings = asyncio.run(_examine(config, reservation, logs)) if reservation.slots else {}
    print_devices(findings, dtype_on(reservation.device))
    row("ok", f"an all-reduce over {len(findings)} rank(s) gave the right sum")


def _try_sandbox(config: Config) -> None:
    """Print whether the sandbox starts here. A failure is an error only for a job that needs the sandbox."""
    if config.reward.rm_type == "code":
        require_sandbox(config, "--rm-type code")
    try:
        check_sandbox()
    except SandboxError as error:
        print(f"sandbox: not available, so no program of the model's can be confined: {error}")
    else:
        print("sandbox: bubblewrap confines a program")


def _reserve_everything(config: Config, hardware: Hardware) -> Reservation:
    """Reserve every GPU, or without GPUs two processes on each node."""
    if (config.cluster.device or hardware.default_device) == "cpu":
        bundles = tuple(min(node.cpus, 2) for node in hardware.nodes if node.cpus)
        return Reservation("cpu", bundles, spread=True)
    if not hardware.gpus:
        raise UsageError("--device cuda, but no GPU is visible; --device cpu would work")
    return Reservation("cuda", tuple(node.gpus for node in hardware.nodes if node.gpus))


async def _examine(config: Config, reservation: Reservation, logs: Path) -> dict[str, DeviceReport]:
    # These modules import Ray, which reads its settings at that moment.
    from slimerl.cluster.actor_group import ActorGroup, workers
    from slimerl.cluster.placement import place

    needed = f"the check needs {len(reservation.slots)} free {reservation.resource}s"
    slots = reservation.slots
    variables = config.cluster.train_env_vars
    async with place(reservation, config.faults.placement_timeout, lambda: needed) as placement:
        await placement.check_tools(engines=slots, offloaded=slots)
        async with workers(placement, "preflight", slots, ProcessSettings(variables), logs) as members:
            return await ActorGroup(placement, members, config).form()
