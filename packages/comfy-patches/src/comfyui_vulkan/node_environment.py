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

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from comfyui_vulkan.log import say
from comfyui_vulkan.node_requirements import Requirements, read_requirements
from comfyui_vulkan.session import Session


def _installed_versions() -> dict[str, Version]:
    versions: dict[str, Version] = {}
    for distribution in importlib.metadata.distributions():
        try:
            versions.setdefault(canonicalize_name(distribution.name), Version(distribution.version))
        except (InvalidVersion, TypeError):
            continue  # pip ignores such a distribution too.
    return versions


def _is_standard_library(folder: Path) -> bool:
    modules = Path(sysconfig.get_path("stdlib")).resolve()
    compiled = [sysconfig.get_config_var("DESTSHARED"), modules / "lib-dynload", Path(sys.base_exec_prefix, "DLLs")]
    return folder.resolve() in [modules, *(Path(each).resolve() for each in compiled if each)]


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
        (self.root / "installed").mkdir(exist_ok=True)
        inherited = [entry for entry in sys.path if Path(entry).is_absolute() and Path(entry).is_dir()]
        # To build a package, pip takes all that this file lists off the path.
        inherited = [entry for entry in inherited if not _is_standard_library(Path(entry))]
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
        try:
            wanted = read_requirements(requirements, self.provided)
        except OSError as error:
            say(f"{owner} may fail to load, as its requirements cannot be read: {error}")
            return
        missing = [package for package in wanted.packages if not self._record(wanted, package, owner).exists()]
        if not missing:
            return
        say(f"Installing the requirements of {owner} into {self.root}")
        for pin, version in wanted.overruled:
            say(f"{owner} asks for {pin}, and gets the {pin.name} {version} that ComfyUI runs on.")
        log = self.root / "logs" / f"{owner}.log"
        log.parent.mkdir(exist_ok=True)
        log.write_bytes(b"")

        def installs(packages: list[str]) -> bool:
            if succeeded := self._run_pip(wanted, packages, requirements.parent, log):
                for package in packages:
                    self._record(wanted, package, owner).touch()
            return succeeded

        if installs(missing):
            return
        # One package that cannot be had must not cost the others. Without a connection, each try would only time out.
        is_offline = "Retrying (Retry(total=0" in log.read_text(encoding="utf-8", errors="replace")
        if len(missing) > 1 and not is_offline:
            missing = [package for package in missing if not installs([package])]
        if missing:
            cause = " It could not reach a package index." if is_offline else ""
            say(f"{owner} may fail to load, as pip could not install {', '.join(missing)}.{cause} See {log}")

    def _record(self, wanted: Requirements, package: str, owner: str) -> Path:
        """A file that exists once the package has been installed."""
        key = "\n".join([owner, package, *wanted.options, *wanted.constraints, self.constraints])
        return self.root / "installed" / hashlib.sha256(key.encode(errors="replace")).hexdigest()

    def _run_pip(self, wanted: Requirements, packages: list[str], folder: Path, log: Path) -> bool:
        with tempfile.TemporaryDirectory() as scratch, log.open("ab") as output:
            listing, constraints = Path(scratch, "requirements.txt"), Path(scratch, "constraints.txt")
            listing.write_text("\n".join([*wanted.options, *packages]), encoding="utf-8-sig")
            constraints.write_text(self.constraints + "\n".join(wanted.constraints), encoding="utf-8-sig")
            command: list[str | Path] = [
                self.python,
                "-m",
                "pip",
                "install",
                "--disable-pip-version-check",
                "--retries",
                "1",
            ]
            command += ["-r", listing, "-c", constraints]
            # Those in pip's settings would also bind the tools with which a package is built, in a place of their own.
            variables = {"PIP_CONSTRAINT": os.devnull, **os.environ}
            done = subprocess.run(
                command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        return not done.returncode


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
            if os.name == "nt":  # whose exec splits arguments at spaces, and crashes when it is given variables
                subprocess.Popen(command, env=variables)
            else:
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
        say(f"Custom nodes' requirements cannot be installed, as {session.data} takes no Python environment: {error}")
        return
    if args.enable_manager:
        environment.install(session.comfyui / "manager_requirements.txt", "ComfyUI-Manager")
        _make_manager_use_pip(Path(args.user_directory or session.data / "user"))
    for node in _enabled_nodes():
        if (node / "requirements.txt").is_file():
            environment.install(node / "requirements.txt", node.name)
    environment.enter()
