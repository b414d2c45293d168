"""The command."""

import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from modelutils import TOOLS
from modelutils.cli import main

from .samples import change, close, pair


@pytest.fixture
def command(capsys):
    def call(*arguments):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return call


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.command)
def test_help(tool, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*tool.command.split(), "--help"])
    assert "--dry-run" in capsys.readouterr().out


def test_a_session(command, save, tmp_path):
    first, second, out = pair(alpha=1.0), pair(rank=3), tmp_path / "sub" / "out.safetensors"
    merge = ["lora", "merge", "--strength", "-5e-1", "2", save(first), save(second), "-o", out]
    assert "would write 2 tensors" in command(*merge, "--dry-run")[1] and not out.exists()
    assert command(*merge)[0] == 0
    close(change(load_file(out)), 2 * change(second) - 0.5 * change(first))
    status, text = command(*merge)
    assert status == 1 and "already exists" in text
    status, text = command("lora", "resize", save(second), "--rank", 1, "-o", out, "--overwrite")
    assert status == 0 and "remaining error" in text


def test_options_without_effect_are_named(command, save):
    model, lora = save({"w": [1.0]}), save(pair())
    for arguments, note in [
        (["merge", model, model, "--mode", "slerp", "--alpha", 0.2, "--beta", 0.2], "slerp does not use: beta\n"),
        (["merge", model, model, "--alpha", 1.5], "held between 0 and 1"),
        (["lora", "merge", lora, "--method", "ties", "--trim", 0.5, "--drop-rate", 0.5], "not use: drop_rate\n"),
    ]:
        assert note in command(*arguments, "--dry-run")[1]


def test_a_rule_file_from_windows(command, save, tmp_path):
    rules, out = tmp_path / "rules.txt", tmp_path / "out.safetensors"
    rules.write_bytes("\ufeff(x) alpha:1\r\n\r\n".encode())
    a, b = (save(dict.fromkeys("xyz", value)) for value in (0.0, 4.0))
    assert command("merge", a, b, "--rules-file", rules, "--rules", "(y) a:0.25", "-o", out)[0] == 0
    assert load_file(out) == {"x": 4, "y": 1, "z": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "-o FILE"),
        (["-o", "x.ckpt"], "must end in .safetensors"),
        (["--dtype", "int4"], "one of fp16"),
        (["-o", "x.safetensors", "--device", "abacus"], "device abacus is not usable"),
    ],
)
def test_errors_are_one_line(arguments, message, command, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, text = command("convert", save({"w": [1.0]}), *arguments)
    assert status == 1 and message in text and text.count("\n") == 1


def test_metadata_cannot_drive_the_terminal(command, save):
    assert "title = \\x1b[2J" in command("inspect", save({"w": [1.0]}, {"title": "\x1b[2J"}))[1]


PAUSED = """
import sys, time
from modelutils import cli, pipeline
pipeline._results = lambda *arguments: print("working", flush=True) or time.sleep(60)
sys.exit(cli.command())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_old_file_whole(number, save, tmp_path):
    source, out = save({"w": torch.ones(4)}), tmp_path / "out.safetensors"
    out.write_text("precious")
    arguments = [sys.executable, "-c", PAUSED, "convert", source, "-o", out, "--overwrite"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(number)
    assert out.read_text() == "precious"
    left = [path.suffix for path in tmp_path.iterdir() if path not in (source, out)]
    assert (process.returncode, left) == ((-9, [".partial"]) if number == signal.SIGKILL else (130, []))


@pytest.mark.parametrize("text", ["\n", "\ufeff# (x) alpha:1\r\n  # later\r\n"])
@pytest.mark.parametrize("flag", ["--rules-file", "--include-file", "--exclude-file"])
def test_a_file_without_entries_is_refused(flag, text, tmp_path, capsys):
    (rules := tmp_path / "rules.txt").write_bytes(text.encode())
    with pytest.raises(SystemExit):
        main(["merge", "a.safetensors", "b.safetensors", flag, str(rules)])
    assert "rules.txt is empty" in capsys.readouterr().err
