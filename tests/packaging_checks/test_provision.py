import subprocess

import pytest

from scripts import provision


def test_a_step_runs_until_it_has_finished_with_the_current_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(provision, "DEPS", tmp_path)
    product, runs = tmp_path / "product", []

    def make(inputs, fail=False):
        def action():
            runs.append(inputs)
            product.touch()
            if fail:
                raise subprocess.CalledProcessError(1, "pip")

        provision.step("the product", product, lambda: inputs, action)

    make("a")
    make("a")
    with pytest.raises(provision.SetupError, match="the product"):
        make("b", fail=True)
    make("a")
    product.unlink()
    make("a")
    assert runs == ["a", "b", "a", "a"]


def test_a_command_gets_its_input_and_gives_its_status_with_no_other_output(tmp_path):
    command = [provision.ROOT / "scripts/env", "sh", "-c", "cat; pwd; exit 7"]
    result = subprocess.run(command, input="typed\n", cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, f"typed\n{tmp_path}\n", "")
