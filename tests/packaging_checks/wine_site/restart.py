"""restart.py LOG: runs on Windows, and has a process ask for a restart as ComfyUI-Manager does."""

import os
import subprocess
import sys
from pathlib import Path

from comfyui_vulkan import node_environment

log = Path(sys.argv[1])
if sys.argv[2:] != ["as the server"]:
    subprocess.run([sys.executable, *sys.argv, "as the server"], stdout=subprocess.PIPE)  # until both close the pipe
elif log.exists():
    log.write_text(log.read_text() + "second\n")
else:
    log.write_text("first\n")
    node_environment._restart_through_launcher()
    Path(os.environ["__COMFY_CLI_SESSION__"] + ".reboot").touch()
