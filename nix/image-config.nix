# How a container of the image starts. Plain data, so that the tests can start one the same way without nixpkgs.
let
  second = 1000 * 1000 * 1000;
in
{
  Entrypoint = [
    "/bin/sh"
    "/opt/comfyui-vulkan/nix/entrypoint.sh"
  ];
  User = "1000:1000";
  WorkingDir = "/data";
  Volumes."/data" = { };
  ExposedPorts."8188/tcp" = { };
  # As process 1, Python ignores SIGTERM. ComfyUI stops cleanly on SIGINT.
  StopSignal = "SIGINT";
  Env = [
    "PATH=/bin"
    "HOME=/data"
    # PyTorch asks for the user's name, and an arbitrary --user has no passwd entry.
    "USER=comfy"
    "LANG=C.UTF-8"
    "COMFYUI_VULKAN_DATA=/data"
    "PYTHONUNBUFFERED=1"
    "SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt"
    "NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics"
  ];
  Healthcheck = {
    Test = [
      "CMD"
      "curl"
      "--fail"
      "--silent"
      "--noproxy"
      "*"
      "http://127.0.0.1:8188/prompt"
    ];
    Interval = 30 * second;
    Timeout = 20 * second;
    StartPeriod = 600 * second;
  };
  Labels = {
    "org.opencontainers.image.title" = "comfyui-vulkan";
    "org.opencontainers.image.licenses" = "GPL-3.0-only";
  };
}
