"""Compiles every default kernel for AMD and Intel cards that are not there, counts its main loop's products for each
instruction slot, and executes AMD's code in an emulator. Fails on a spill or a wrong result. Nothing is timed.

~ marks a count in which inner loops turn once. The emulator's counts, named "ceiling", are exact.
"""

import argparse
import re
import signal
import subprocess
import sys
from pathlib import Path

from . import mesa

_SHIM_CHATTER = re.compile(
    r"Unknown (drm|DRM)|DRM_|ac_compute_device_uuid|WARNING: radv is not a conformant|MESA: warning"
)
_NOTHING_MATCHED = 3  # an exit status


def _check(name: str, release: str, options: argparse.Namespace) -> int:
    """Runs in a process of its own, which sees this card alone."""
    from . import compiling, executing, simulation

    card = simulation.Card(name)
    adapter = card.gpu.device.adapter
    print(f"\n{name} ({mesa.CARDS[name].sold_as}) on {adapter.driver_info}")
    if adapter.faster_driver:
        print(f"Its users are told: {adapter.faster_driver}")
    dump = options.dump and options.dump / f"{name}-{release}"
    compiled, failures = 0, list[str]()
    if options.stage != "execute":
        compiled, failures = compiling.compile_all(card, options.only, options.tuning, dump)
    executed = counted = 0
    if options.stage != "compile" and card.generation:
        executed, wrong = executing.execute_all(card, options.only)
        counted = executing.print_ceilings(card, options.only)
        failures += wrong
    summary = f"{compiled} kernels compiled, {executed} cases executed, {len(failures)} failures"
    print(f"{name} on {adapter.driver_info}: {summary}", *failures, sep="\n  ")
    return 1 if failures else 0 if compiled + executed + counted else _NOTHING_MATCHED


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test -s cards --", description=__doc__)
    parser.add_argument("cards", nargs="*", metavar="CARD", help=f"any of {', '.join(mesa.CARDS)}; all by default")
    parser.add_argument("--mesa", choices=mesa.MESAS, help="both by default")
    parser.add_argument("-k", dest="only", default="", metavar="REGEX", help="only kernels whose names match")
    parser.add_argument("--stage", choices=["compile", "execute"], help="both by default")
    parser.add_argument("--tuning", action="store_true", help="also the tiles that only `tune` tries")
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="write each kernel's source and assembly there")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cards) - set(mesa.CARDS):
        parser.error(f"there is no card {', '.join(unknown)}; choose from {', '.join(mesa.CARDS)}")
    if options.inside:
        return _check(options.inside[0], options.inside[1], options)
    failed, matched = [], False
    for name in options.cards or mesa.CARDS:
        for release in [options.mesa] if options.mesa else mesa.MESAS:
            python, environment = mesa.python_on(mesa.CARDS[name], release)
            command = [*python, "-m", __package__, *sys.argv[1:], "--inside", name, release]
            child = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False)
            sys.stderr.writelines(line for line in child.stderr.splitlines(True) if not _SHIM_CHATTER.match(line))
            crash = f" (the driver crashed: {signal.Signals(-child.returncode).name})" if child.returncode < 0 else ""
            failed += [f"{name} on {release}{crash}"] * (child.returncode not in (0, _NOTHING_MATCHED))
            matched |= child.returncode != _NOTHING_MATCHED
    if not matched:
        parser.error("nothing matches on these cards. Only AMD's code is executed")
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nAll passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
