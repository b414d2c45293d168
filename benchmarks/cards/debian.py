"""Packages of Debian 13, from the mirror that this machine's apt uses. Needs no root, and installs nothing."""

import fcntl
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".deps" / "mesa"
STABLE, BACKPORTS = "trixie", "trixie-backports"


def made_once(name: str, make: Callable[[Path], None]) -> Path:
    """A folder that `make` fills. It gets its name only when it is whole, so an interrupted run starts afresh."""
    folder, draft = FOLDER / name, FOLDER / f"{name}.partial"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Setting up {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    return folder


def _apt(state: Path, kind: str, *command: str) -> None:
    """Runs apt-get as on a machine with nothing installed. `kind` is deb or deb-src. Downloads go under `state`."""
    listed = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = subprocess.check_output(listed, text=True).split() if shutil.which("apt-get") else []
    if not (mirror := next((uri for uri in mirrors if uri.endswith("/debian/")), None)):
        raise SystemExit("The simulated cards come from Debian's packages. Run this on Debian, or in its container.")
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    keyring = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    (state / "sources").write_text(
        "".join(f"{kind} {keyring} {mirror} {suite} main\n" for suite in (STABLE, BACKPORTS))
    )
    paths = {"State": state, "State::status": state / "status", "Cache": state}
    paths |= {"Etc::sourcelist": state / "sources", "Etc::sourceparts": state / "none"}
    apt = ["apt-get", "-qq", "-oAcquire::Languages=none", "-oAPT::Sandbox::User=root"]
    apt += [f"-oDir::{name}={path}" for name, path in paths.items()]
    for arguments in (["update"], command):
        subprocess.run([*apt, *arguments], check=True, cwd=state, stdout=sys.stderr)


def unpack(suite: str, packages: list[str], root: Path) -> None:
    """Fills `root` with the packages and all that they need, the C library included."""
    _apt(state := root / "apt", "deb", "install", "--download-only", "--no-install-recommends", "-t", suite, *packages)
    for package in state.glob("archives/*.deb"):
        subprocess.run(["dpkg", "-x", package, root], check=True)
    shutil.rmtree(state)


def unpack_source(suite: str, package: str, folders: list[str], root: Path) -> None:
    """Fills `root` with some folders of a package's upstream source."""
    _apt(state := root / "apt", "deb-src", "source", "--download-only", f"{package}/{suite}")
    [archive] = state.glob("*.orig.tar.?z")
    wanted = [f"*/{folder}" for folder in folders]
    options = ["--strip-components=1", "--wildcards", "--no-wildcards-match-slash"]
    subprocess.run(["tar", "-xf", archive, "-C", root, *options, *wanted], check=True)
    shutil.rmtree(state)
