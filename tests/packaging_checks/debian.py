"""Debian 13 with its backports, made by mmdebstrap, for the checks that need a system of their own."""

import os
import shlex
import shutil
import subprocess

from scripts.provision import ROOT

# The variables by which pip, requests and OpenSSL trust a site's own proxy or package cache.
TRUST = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def bootstrap(target, *backported):
    """Writes a folder or a .tar. It trusts the certificates that this machine trusts."""
    assert os.geteuid() == 0 and shutil.which("mmdebstrap"), "This check needs root and mmdebstrap."
    hooks = [
        """sed -i '1{p;s/ trixie / trixie-backports /}' "$1/etc/apt/sources.list" """,
        "sync-in /usr/local/share/ca-certificates /usr/local/share/ca-certificates",
        'chroot "$1" update-ca-certificates',
    ]
    if backported:
        install = f"apt-get install -y --no-install-recommends {' '.join(backported)}"
        hooks += [f'chroot "$1" sh -c "apt-get update && {install} -t trixie-backports"']
    options = ["--variant=apt", "--include=ca-certificates", *(f"--customize-hook={hook}" for hook in hooks)]
    subprocess.run(["mmdebstrap", *options, "trixie", target], check=True)


def copy_checkout(destination):
    """What a clone would hold if all changes were committed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)


def as_launcher(command):
    """A `python` for `Server`, which runs `command` in place of `python -m comfyui_vulkan.launcher`."""
    return ["sh", "-c", f'shift 2; exec {shlex.join(map(str, command))} "$@"', "sh"]
