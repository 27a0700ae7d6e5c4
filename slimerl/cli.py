"""Implements the `slimerl` command. Each subcommand imports what it needs, so that help is instant."""

import argparse
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from slimerl import __version__, api
from slimerl.system.keys import remember_process_secrets
from slimerl.tracking.console import configure, printable
from slimerl.types.credentials import masked
from slimerl.types.errors import SlimerlError, Terminated, UsageError, log

HELP_FLAGS = {"-h", "--help"}
EXIT_SECONDS = 30  # how long other threads get to end after the command has finished

STATUS_FAILED = 1
STATUS_REFUSED = 2
STATUS_INTERRUPTED = 130  # as a shell reports SIGINT
STATUS_TERMINATED = 143  # as a shell reports SIGTERM


def train(argv: list[str]) -> None:
    """Train, alternating generation and training."""
    _train(argv, "slimerl train", asynchronous=False)


def train_async(argv: list[str]) -> None:
    """Train while generation goes on."""
    _train(argv, "slimerl train-async", asynchronous=True)


def _train(argv: list[str], program: str, asynchronous: bool) -> None:
    if not argv or HELP_FLAGS.intersection(argv):
        from slimerl.config.reference import help_text

        print(help_text(program))
        sys.exit(0 if argv else STATUS_REFUSED)
    api.run_job(argv, keywords={}, asynchronous=asynchronous, may_exit=True)


def evaluate(argv: list[str]) -> None:
    """Score a model, an adapter or a checkpoint on evaluation sets."""
    if not argv or HELP_FLAGS.intersection(argv):
        from slimerl.config.reference import evaluation_help_text

        print(evaluation_help_text())
        sys.exit(0 if argv else STATUS_REFUSED)
    model, *flags = argv
    if model.startswith("--"):
        raise UsageError("the model comes first, as in: slimerl eval MODEL --eval-prompt-data FILE")
    scores = api.run_evaluation(model, flags, keywords={}, may_exit=True)
    if scores:
        from slimerl.tracking.score_table import print_scores

        print_scores(scores.model, scores.metrics)


def export(argv: list[str]) -> None:
    """Write a checkpoint in Hugging Face format. It needs no GPU."""
    parser = _parser("export")
    parser.add_argument("checkpoint", help="a checkpoint, a folder of them, or a PEFT adapter to merge")
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--ckpt-step", type=int, metavar="N", help="take iter_N; default: the latest")
    parser.add_argument(
        "--hf-checkpoint", metavar="MODEL", help="the run's, if it has moved or is not recorded"
    )
    parser.add_argument("--ref-load", metavar="MODEL", help="likewise, if an adapter was trained on that")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: as trained")
    parser.add_argument(
        "--adapter-only", action="store_true", help="write LoRA's adapter, and no merged model"
    )
    parser.add_argument("--trainer-timeout", type=float, metavar="SECONDS", help="how long it may take")
    args = parser.parse_args(argv)
    configure(None)
    print(api.export(**vars(args)))


def plan(argv: list[str]) -> None:
    """List the layouts that fit a job, the best first. It takes the job's flags."""
    parser = _parser("plan")
    parser.epilog = (
        "--gpu CARD, --gpu-memory GIB, --host-memory GIB and --network-gbps N describe machines that are not "
        "here. --mean-prompt-len N and --mean-response-len N describe the samples."
    )
    parser.add_argument("--asynchronous", action="store_true", help="the job is train-async")
    args, job_flags = parser.parse_known_args(argv)
    from slimerl.launch.list_layouts import list_layouts

    list_layouts(job_flags, args.asynchronous)


def serve(argv: list[str]) -> None:
    """Start an engine that a job can use as an external one. --sglang-X sets the server's --X."""
    from slimerl.launch.serve import serve

    parser = _parser("serve")
    parser.add_argument("--hf-checkpoint", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--host", default="127.0.0.1", help="any other address needs SLIMERL_ENGINE_KEY")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--rollout-num-gpus-per-engine", type=int, default=1, help="the TP size")
    parser.add_argument("--disable-decode-kernels", action="store_true", help="decode with SGLang's own")
    parser.add_argument("--speculate", choices=["auto", "always", "off"], default="auto")
    parser.add_argument("--use-rollout-routing-replay", action="store_true", help="report the chosen experts")
    args, server_flags = parser.parse_known_args(argv)
    serve(
        checkpoint=args.hf_checkpoint,
        host=args.host,
        port=args.port,
        device=args.device,
        tensor=args.rollout_num_gpus_per_engine,
        argv=server_flags,
        decode_kernels=not args.disable_decode_kernels,
        speculate=args.speculate,
        with_routes=args.use_rollout_routing_replay,
    )


def doctor(argv: list[str]) -> None:
    """Check the machines. With a job's flags, prove its layout on a small random model of its family."""
    parser = _parser("doctor")
    parser.add_argument("--asynchronous", action="store_true", help="the job is train-async")
    args, job_flags = parser.parse_known_args(argv)
    from slimerl.launch.doctor.command import doctor

    print(f"slimerl {__version__}", flush=True)
    doctor(job_flags, args.asynchronous)


def model_args(argv: list[str]) -> None:
    """Print a checkpoint's MODEL_ARGS script."""
    from slimerl.config.hub import local_folder, read_architecture
    from slimerl.config.model_args import model_args_script

    parser = _parser("model-args")
    parser.add_argument("checkpoint", help="a folder or a hub name")
    args = parser.parse_args(argv)
    folder = local_folder(args.checkpoint, weights=False)
    print(model_args_script(read_architecture(folder)), end="")


def report(argv: list[str]) -> None:
    """Write one HTML page about a run, or one that compares runs."""
    parser = _parser("report")
    parser.add_argument("run_dir", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, help="default: a file in the first run's folder")
    args = parser.parse_args(argv)
    from slimerl.tracking.report import write_comparison, write_report

    if len(args.run_dir) == 1:
        page = write_report(args.run_dir[0], args.output)
    else:
        page = write_comparison(args.run_dir, args.output)
    print(page)


def inspect(argv: list[str]) -> None:
    """Show a rollout dump in the terminal."""
    parser = _parser("inspect")
    parser.add_argument("dump", type=Path)
    parser.add_argument("--hf-checkpoint", help="whose tokenizer shows which tokens are masked")
    parser.add_argument("--groups", type=int, default=4, help="how many to show")
    args = parser.parse_args(argv)
    from slimerl.rollout.inspection import show_dump

    show_dump(args.dump, args.hf_checkpoint, args.groups)


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "train": train,
    "train-async": train_async,
    "eval": evaluate,
    "export": export,
    "plan": plan,
    "serve": serve,
    "doctor": doctor,
    "model-args": model_args,
    "report": report,
    "inspect": inspect,
}


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand, print its error if it fails, and return the exit status."""
    if argv is None:
        argv = sys.argv[1:]
    command = _choose_command(argv[:1])
    remember_process_secrets()
    try:
        command(argv[1:])
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return STATUS_INTERRUPTED
    except Terminated as error:
        _report(str(error))
        return STATUS_TERMINATED
    except UsageError as error:
        _report(f"error: {error}")
        return STATUS_REFUSED
    except SlimerlError as error:
        _report(f"error: {error}")
        return STATUS_FAILED
    except Exception:  # a bug in a plug-in or in slimerl
        _report(masked(traceback.format_exc()).rstrip())
        return STATUS_FAILED
    return 0


def run(argv: list[str] | None = None) -> NoReturn:
    """Run the command and exit, even if a plug-in has left a thread running."""
    status = main(argv)
    sys.stdout.flush()
    sys.stderr.flush()
    timer = threading.Timer(EXIT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()
    sys.exit(status)


def _choose_command(first_word: list[str]) -> Callable[[list[str]], None]:
    """Return the subcommand that the first word names. If it names none, as with --help, exit."""
    parser = argparse.ArgumentParser("slimerl", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=f"slimerl {__version__}")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subcommands.add_parser(name, help=command.__doc__).set_defaults(command=command)
    if not first_word:
        parser.print_help()
        sys.exit(STATUS_REFUSED)
    return parser.parse_args(first_word).command


def _report(message: str) -> None:
    """Print the error that is being handled, and put its traceback in the run's log file."""
    log.debug("the run ended", exc_info=True)
    print(printable(message), file=sys.stderr)


def _parser(name: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"slimerl {name}", description=COMMANDS[name].__doc__, allow_abbrev=False)
