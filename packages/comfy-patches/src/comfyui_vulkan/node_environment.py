"""A virtual environment in the data folder, for what custom nodes and ComfyUI-Manager install.

It is searched after the Python that started us, which may be read-only. So it adds packages and replaces none:
whatever a node asks for, PyTorch, ComfyUI's requirements and our own packages stay as they were tested.
"""

import atexit
import configparser
import hashlib
import importlib.metadata
import logging
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from comfyui_vulkan.log import PREFIX
from comfyui_vulkan.session import Session


def _say(message: str) -> None:
    print(f"{PREFIX} {message}", file=sys.stderr, flush=True)  # ComfyUI has not set up logging yet.


def _installed_versions() -> dict[str, Version]:
    versions: dict[str, Version] = {}
    for distribution in importlib.metadata.distributions():
        try:
            versions.setdefault(canonicalize_name(distribution.name), Version(distribution.version))
        except (InvalidVersion, TypeError):
            continue  # pip ignores such a distribution too.
    return versions


class NodeEnvironment:
    """Creates or refreshes the environment. Compiled packages fit one Python version, so each has its own."""

    def __init__(self, data: Path) -> None:
        self.root = data / "python" / sys.implementation.cache_tag
        paths = sysconfig.get_paths("venv", vars={"base": str(self.root), "platbase": str(self.root)})
        self.packages = paths["purelib"]
        self.python = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python")
        self.provided = _installed_versions()
        self.constraints = "".join(f"{name}=={version}\n" for name, version in sorted(self.provided.items()))

        # An upgrade moves the interpreter and its packages, and venv would keep the links to the old ones.
        for link in self.python.parent.glob("*thon*"):
            if link.is_symlink():
                link.unlink()
        venv.create(self.root, symlinks=os.name != "nt")
        inherited = [entry for entry in sys.path if Path(entry).is_absolute() and Path(entry).is_dir()]
        search_last = f"import sys; sys.path.remove({self.packages!a}); sys.path.append({self.packages!a})"
        Path(self.packages, "provided.pth").write_text("\n".join([*inherited, search_last, ""]))

        # These bind every pip of this environment, ours, the Manager's and the user's, to the provided versions.
        constraints = self.root / "constraints.txt"
        constraints.write_text(self.constraints)
        settings = self.root / ("pip.ini" if os.name == "nt" else "pip.conf")
        settings.write_text(f"[install]\nconstraint = {constraints.as_uri()}\n")

    def enter(self) -> None:
        """Makes its packages importable, and sends here what is installed with `sys.executable -m pip`."""
        site.addsitedir(self.packages)
        sys.executable = str(self.python)
        os.environ["PATH"] = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        os.environ["VIRTUAL_ENV"] = str(self.root)

    def install(self, requirements: Path, owner: str) -> None:
        """Installs a requirements file once. After a failure ComfyUI still starts, and the next start tries again."""
        content = requirements.read_bytes()
        record = self.root / "installed" / hashlib.sha256(content + self.constraints.encode()).hexdigest()
        if record.exists():
            return
        _say(f"Installing the requirements of {owner} into {self.root}")
        lines = content.decode("utf-8-sig", errors="replace").splitlines()
        kept = [line for line in lines if not self._would_replace(line, owner)]
        with tempfile.TemporaryDirectory() as scratch:
            listing = requirements
            if kept != lines:
                listing = Path(scratch, requirements.name)
                listing.write_text("\n".join(kept), encoding="utf-8")
            command = [str(self.python), "-m", "pip", "install", "--disable-pip-version-check", "--retries", "1"]
            result = subprocess.run([*command, "-r", listing], cwd=requirements.parent, stdin=subprocess.DEVNULL)
        if result.returncode:
            _say(f"pip could not install {requirements}, for the reason above. {owner} may fail to load.")
            return
        record.parent.mkdir(exist_ok=True)
        record.touch()

    def _would_replace(self, line: str, owner: str) -> bool:
        """Nodes often pin versions that they do not need. One such line must not cost them their other packages."""
        try:
            wanted = Requirement(line.partition(" #")[0].strip())
        except InvalidRequirement:
            return False  # An option, a path or a comment: pip's business.
        version = self.provided.get(canonicalize_name(wanted.name))
        if version is None or (not wanted.url and wanted.specifier.contains(version, prereleases=True)):
            return False
        _say(f"{owner} asks for {wanted}, and gets the {wanted.name} {version} that ComfyUI runs on.")
        return True


def _enabled_nodes() -> Iterator[Path]:
    """The folders of the custom nodes that ComfyUI is about to load."""
    import folder_paths
    from comfy.cli_args import args
    from utils.extra_config import load_extra_path_config

    # main.py reads these files again, to no further effect. Logging with no handler would install one for good.
    silence = logging.NullHandler()
    logging.root.addHandler(silence)
    for configuration in chain.from_iterable(args.extra_model_paths_config or []):
        load_extra_path_config(configuration)
    logging.root.removeHandler(silence)

    for folder in folder_paths.get_folder_paths("custom_nodes"):
        for node in sorted(Path(folder).glob("*")):
            allowed = not args.disable_all_custom_nodes or node.name in args.whitelist_custom_nodes
            if allowed and not node.name.endswith(".disabled"):
                yield node


def _make_manager_use_pip(user_folder: Path) -> None:
    """uv, the Manager's default, sees no provided package and would download a second PyTorch."""
    path = user_folder / "__manager" / "config.ini"
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    settings.read(path)
    settings.read_dict({"default": {"use_uv": "False", "use_unified_resolver": "False"}})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        settings.write(file)


def _restart_through_launcher() -> None:
    """Left alone, the Manager restarts main.py, which is ComfyUI without Vulkan.

    Under comfy-cli's protocol it instead leaves a `.reboot` file and exits.
    """
    if "__COMFY_CLI_SESSION__" in os.environ:
        return
    command, variables, directory = [sys.executable, *sys.orig_argv[1:]], dict(os.environ), Path.cwd()
    scratch = tempfile.TemporaryDirectory(prefix="comfyui-vulkan-")
    os.environ["__COMFY_CLI_SESSION__"] = str(Path(scratch.name, "session"))

    @atexit.register
    def restart_if_asked() -> None:
        asked = Path(scratch.name, "session.reboot").exists()
        scratch.cleanup()
        if asked:
            os.chdir(directory)
            os.execve(command[0], command, variables)


def activate(session: Session) -> None:
    """Call once ComfyUI is importable, before its main.py runs. Without a data folder, nothing is installed."""
    from comfy.cli_args import args

    if args.enable_manager:
        _restart_through_launcher()
    if session.data is None:
        return
    try:
        environment = NodeEnvironment(session.data)
    except OSError as error:
        _say(f"Custom nodes' requirements cannot be installed, as {session.data} takes no Python environment: {error}")
        return
    if args.enable_manager:
        environment.install(session.comfyui / "manager_requirements.txt", "ComfyUI-Manager")
        _make_manager_use_pip(Path(args.user_directory or session.data / "user"))
    for node in _enabled_nodes():
        if (node / "requirements.txt").is_file():
            environment.install(node / "requirements.txt", node.name)
    environment.enter()
