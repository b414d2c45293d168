"""The project's checks. They run in the tests' environment: `scripts/test -s NAME`."""

import shutil
import tomllib
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests", "pytorch"]

PACKAGES = sorted(manifest.parent for manifest in Path("packages").glob("*/pyproject.toml"))


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style of all Python code."""
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the types of the source."""
    session.run(
        "mypy", *(package / "src" for package in PACKAGES), "benchmarks", "testbed", "scripts", "nix", "noxfile.py"
    )


def in_two_processes(session: nox.Session, marks: str) -> None:
    session.run(
        "pytest", "-m", marks, "-n", "2", "--dist", "loadfile", "--durations", "15", env={"OMP_NUM_THREADS": "1"}
    )


@nox.session
def tests(session: nox.Session) -> None:
    """Run all tests but the slow ones, or pytest with the arguments after `--`."""
    if session.posargs:
        session.run("pytest", *session.posargs)
    else:
        in_two_processes(session, "not slow")


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that CI has no time for."""
    in_two_processes(session, "slow")


@nox.session
def pytorch(session: nox.Session) -> None:
    """With the PyTorch of Nix and Windows, run the tests that depend most on its version, or those after `--`."""
    pins = tomllib.loads(Path("pins.toml").read_text(encoding="utf-8"))["nix"]
    folder = Path(f".deps/torch-{pins['torch']}").absolute()
    if not folder.exists():  # it borrows NVIDIA's libraries from the newest PyTorch, which lacks only this one
        wanted = ["nvidia-curand", *(f"{name}=={version}" for name, version in pins.items())]
        session.run("pip", "install", "--no-compile", "--no-deps", "--target", folder, *wanted, silent=True)
    sensitive = [f"tests/runtime/test_{name}.py" for name in ("autocast", "compatibility", "loss_scaling", "private")]
    session.run(
        "pytest", *(session.posargs or ["tests/packs/test_cuda_alias.py", *sensitive]), env={"PYTHONPATH": str(folder)}
    )


@nox.session
def contract(session: nox.Session) -> None:
    """Lint, then test modelutils against its contract for reading and writing models."""
    lint(session)
    session.run("python", "-m", "compileall", "-q", "packages/modelutils/src")
    session.run("git", "diff", "--check", "HEAD", external=True)
    session.run("pytest", "tests/modelutils", *session.posargs)


@nox.session
def opinfo(session: nox.Session) -> None:
    """Compare the device with the CPU on all of PyTorch's operator samples."""
    session.run("pytest", "tests/runtime/test_opinfo.py", *session.posargs, env={"OPINFO_ALL": "1"})


@nox.session
def models(session: nox.Session) -> None:
    """Compare every small model with stock ComfyUI in 16 bits too, in each tier."""
    session.run("pytest", "tests/models/test_models.py", *session.posargs, env={"MODELS_ALL": "1"})


@nox.session
def upstream(session: nox.Session) -> None:
    """Say which patches fit the ComfyUI in the folder after `--`, and compare the models with it."""
    session.run("python", "-m", "benchmarks.upstream", *session.posargs)


@nox.session
def cards(session: nox.Session) -> None:
    """Compile the kernels for AMD and Intel cards without one, count their instructions, and execute AMD's code."""
    session.run("python", "-m", "benchmarks.cards", *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """Build a wheel of each package into dist/."""
    shutil.rmtree("dist", ignore_errors=True)
    for package in PACKAGES:
        with session.chdir(package):
            session.run("hatchling", "build", "--target", "wheel", "--directory", "../../dist")


@nox.session
def installed(session: nox.Session) -> None:
    """Install from the wheels and from the last commit, each in a new environment, and run a workflow. Slow."""
    wheels(session)
    session.run("pytest", "tests/packaging_checks/outside_checkout.py", *session.posargs)


@nox.session
def image(session: nox.Session) -> None:
    """Build the Containerfile, and run the doctor and a workflow in it. Slow. Needs root, buildah and mmdebstrap."""
    session.run("pytest", "-s", "tests/packaging_checks/built_image.py", *session.posargs)


@nox.session
def windows(session: nox.Session) -> None:
    """Set up as on Windows, under Wine, and test there. Slow. Needs root and mmdebstrap."""
    session.run("pytest", "-s", "tests/packaging_checks/under_wine.py", *session.posargs)
