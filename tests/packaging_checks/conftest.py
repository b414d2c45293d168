import json
import os
import subprocess

import pytest

from scripts import provision

TOOLS = provision.DEPS / "packaging-tools"


@pytest.fixture(scope="session")
def tools():
    """The folder with Nix, its linters and bubblewrap. This Nix is old: it evaluates, but knows no flakes."""
    packages = ["nix", "statix", "deadnix", "bubblewrap"]
    provision.provision(lambda: provision.conda_step("packaging tools", TOOLS, packages))
    return TOOLS / "bin"


@pytest.fixture(scope="session")
def run_tool(tools, tmp_path_factory):
    """Runs a tool in the checkout, with a Nix store of its own, and returns what it printed."""
    variables = {**os.environ, "NIX_REMOTE": str(tmp_path_factory.mktemp("store"))}

    def run(name, *arguments):
        command = [tools / name, *arguments]
        result = subprocess.run(command, cwd=provision.ROOT, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="session")
def evaluate(run_tool):
    """Evaluates a Nix expression, in which `given` is the second argument."""

    def run(expression, given=None):
        function = f"{{ json }}: let given = builtins.fromJSON json; in {expression}"
        flags = ["--eval", "--strict", "--json", "--argstr", "json", json.dumps(given)]
        return json.loads(run_tool("nix-instantiate", *flags, "--expr", function))

    return run
