import subprocess
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from scripts import provision


def test_a_step_runs_until_it_has_finished_with_the_current_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(provision, "DEPS", tmp_path)
    monkeypatch.setattr(provision, "PAUSES_BEFORE_RETRIES", ())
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
    command = [provision.ROOT / "scripts/env", "--test", "sh", "-c", "cat; pwd; exit 7"]
    result = subprocess.run(command, input="typed\n", cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, f"typed\n{tmp_path}\n", "")


@pytest.mark.parametrize("failures", [2, 3])
def test_a_download_gets_three_tries(tmp_path, monkeypatch, failures):
    monkeypatch.setattr(provision, "DEPS", tmp_path)
    monkeypatch.setattr(provision.time, "sleep", lambda seconds: None)
    download = Mock(side_effect=[subprocess.CalledProcessError(1, "conda")] * failures + [None])
    monkeypatch.setattr(provision, "download", download)
    with pytest.raises(provision.SetupError) if failures == 3 else nullcontext():
        provision.conda_step("a package", tmp_path / "prefix", ["package"])
    assert download.call_count == 3


def test_what_only_the_tests_need_is_not_installed_to_run():
    to_run, to_test = (set(provision.requirements(testing=testing)) for testing in (False, True))
    assert {"gguf", "platformdirs"} <= to_run < to_test
    assert {"hypothesis", "nox", "playwright", "pytest"} <= to_test - to_run
