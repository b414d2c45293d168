"""Runs on Windows, in the checkout: a second start waits for the set-up's lock, and Ctrl+C ends the server cleanly."""

import ctypes
import signal
import socket
import subprocess
import sys
import time

sys.path.insert(0, "scripts")
import provision

windows = ctypes.windll.kernel32
windows.FreeConsole()  # Ctrl+C reaches every process of a console
assert windows.AllocConsole()
windows.SetConsoleCtrlHandler(None, False)
signal.signal(signal.SIGINT, signal.SIG_IGN)
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]

start = [sys.executable, "scripts/environment.py"]
with (provision.DEPS / "lock").open("a") as lock:
    provision.wait_for_lock(lock)
    second = subprocess.Popen([*start, "python", "-c", "pass"])
    time.sleep(10)
    assert second.poll() is None
assert second.wait() == 0

server = subprocess.Popen([*start, "--serve", "--cpu", f"--port={port}"], stderr=subprocess.PIPE, encoding="utf-8")
assert any("To see the GUI" in line for line in server.stderr)
assert windows.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
rest = server.communicate(timeout=300)[1]
assert server.returncode == 0 and "Stopped server" in rest and "Traceback" not in rest, (server.returncode, rest)
