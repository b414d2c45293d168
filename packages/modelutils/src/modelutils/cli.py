"""The `modelutils` command, made from the tools' declarations."""

import argparse
import os
import re
import signal
import sys
import textwrap
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from modelutils import TOOLS, ModelUtilsError, Tool
from modelutils.allocator import reuse_freed_memory
from modelutils.tools.options import Choice, File, Files, Flag, Lines, PerInput, Variants
from modelutils.tools.tool import Declared, declared

_GROUPS = {"lora": "Merge, apply, extract, resize and normalise LoRAs.", "embedding": "Merge and shorten embeddings."}
_WIDTH = 78
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _text_file(name: str) -> str:
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {name} as UTF-8 text: {error}") from None
    if all(line.strip()[:1] in ("", "#") for line in text.splitlines()):  # which would change every layer
        raise argparse.ArgumentTypeError(f"{name} is empty" + " but for comments" * bool(text.strip()))
    return text


def _add_option(parser: argparse.ArgumentParser, entry: Declared) -> None:
    name, option, default, positional = entry
    flag, help = _flag(name), option.help.replace("%", "%%")
    if positional:
        count = "+" if isinstance(option, Files) else "?" if default is None else None
        parser.add_argument(name, metavar=name.upper(), nargs=count, help=help)
    elif isinstance(option, Flag):
        parser.add_argument(flag, action="store_true", help=help)
    elif isinstance(option, Lines):
        parser.add_argument(flag, action="append", metavar="TEXT", help=f"{help} May be repeated.")
        parser.add_argument(
            f"{flag}-file", dest=name, action="append", type=_text_file, metavar="FILE", help="The same, one per line."
        )
    elif isinstance(option, PerInput):
        parser.add_argument(flag, nargs="+", action="extend", metavar="X", help=help)
    else:
        choices = f" One of: {', '.join(option.choices)}." if isinstance(option, Choice) else ""
        shown = "" if default in (None, "", "default") else f" Default: {default}."
        parser.add_argument(flag, metavar="FILE" if isinstance(option, File) else None, help=help + choices + shown)


def _explanations(tool: type[Tool]) -> Iterator[str]:
    """The values of the tool's first explained option, which is its mode."""
    for name, option, _, _ in declared(tool):
        if isinstance(option, Variants):
            yield f"{_flag(name)}:"
            for choice, variant in option.variants.items():
                uses = "".join(f" {_flag(used)}: {meaning}." for used, meaning in variant.uses.items() if meaning)
                if variant.description:
                    yield textwrap.fill(f"  {choice}: {variant.description}{uses}", _WIDTH, subsequent_indent="    ")
            return


def _add_tool(commands: Any, tool: type[Tool]) -> None:
    parser = commands.add_parser(
        tool.command.split()[-1],
        help=tool.__doc__,
        description=textwrap.fill(tool.__doc__ or "", _WIDTH),
        epilog="\n".join(_explanations(tool)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(tool=tool)
    what = "Also save the report, as .md or .csv." if tool.analysis else "The file to write."
    parser.add_argument("-o", "--output", metavar="FILE", help=what)
    for entry in declared(tool):
        _add_option(parser, entry)
    running = parser.add_argument_group("running")
    running.add_argument("--overwrite", action="store_true", help="Replace the output if it exists.")
    running.add_argument("--dry-run", action="store_true", help="Check the headers and report the plan only.")
    running.add_argument("--device", help="Where to compute: cpu (the default), vk, or any PyTorch device.")
    running.add_argument("-v", "--verbose", action="store_true", help="List every name in the report's notes.")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="modelutils", description="Streaming tools for models and LoRAs.")
    commands = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    for tool in TOOLS:
        group = tool.command.rpartition(" ")[0]
        if group not in commands:
            family = commands[""].add_parser(group, help=_GROUPS[group], description=_GROUPS[group])
            commands[group] = family.add_subparsers(required=True, metavar="COMMAND")
        _add_tool(commands[group], tool)
    return parser


def _bind_numbers(arguments: Sequence[str]) -> Iterator[str]:
    """`--strength 1 -2 FILE` as `--strength=1 --strength=-2 FILE`. argparse would take the file for a third number."""
    flags = {_flag(entry.name) for tool in TOOLS for entry in declared(tool) if isinstance(entry.option, PerInput)}
    pending = deque(arguments)
    while pending:
        word = pending.popleft()
        if not (word in flags and pending and _NUMBER.fullmatch(pending[0])):
            yield word
        while word in flags and pending and _NUMBER.fullmatch(pending[0]):
            yield f"{word}={pending.popleft()}"


@contextmanager
def _terminable() -> Iterator[None]:
    """Makes `kill` and a closed terminal clean up as Ctrl-C does, unless they are ignored, as under nohup."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _printable(text: object) -> str:
    """Names and metadata come from strangers' files, and must not drive the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], str(text))


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(build_parser().parse_args(list(_bind_numbers(sys.argv[1:] if arguments is None else arguments))))
    tool, verbose = options.pop("tool"), options.pop("verbose", False)
    running = {name: options.pop(name) for name in ("output", "overwrite", "dry_run", "device") if name in options}
    interval = 0.1 if sys.stderr.isatty() else 5  # a log gets a line now and then
    try:
        with _terminable(), tqdm(unit="B", unit_scale=True, leave=False, mininterval=interval, delay=0.5) as bar:

            def progress(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            report = tool(**options).run(**running, progress=progress)
        print(_printable(report.render(verbose)), flush=True)
    except ModelUtilsError as error:
        print(f"modelutils: error: {_printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("modelutils: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `modelutils inspect FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def command() -> int:
    """`main`, in a process of its own."""
    reuse_freed_memory()
    return main()
