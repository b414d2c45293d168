# The container image, as an archive for `docker load` or `podman load`.
{
  lib,
  dockerTools,
  bashInteractive,
  coreutils,
  curl,
  comfyui-vulkan,
}:
let
  package = comfyui-vulkan.override { withTestTools = true; };
  accounts = dockerTools.fakeNss.override {
    extraPasswdLines = [ "comfy:x:1000:1000:ComfyUI:/data:/bin/sh" ];
    extraGroupLines = [ "comfy:x:1000:" ];
  };
in
dockerTools.buildLayeredImage {
  name = "comfyui-vulkan";
  tag = "latest";
  contents = [
    package
    package.interpreter
    package.doctor
    package.modelutils
    accounts
    bashInteractive
    coreutils
    curl
    dockerTools.caCertificates
    dockerTools.usrBinEnv
  ];
  extraCommands = ''
    mkdir -p opt usr/share/vulkan/icd.d
    mkdir -m 1777 data tmp
    cp -r ${lib.cleanSource ../.} opt/comfyui-vulkan
    ln -s ${package.comfyui} opt/ComfyUI
    ln -s ${package.drivers}/pinned_lvp.json usr/share/vulkan/icd.d/lvp_icd.json
  '';
  config = import ./image-config.nix;
}
