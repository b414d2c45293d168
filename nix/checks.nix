# What `nix flake check` builds.
{ pkgs, module }:
let
  inherit (pkgs) lib;
  pins = lib.importTOML ../pins.toml;
  package = pkgs.comfyui-vulkan.override { withTestTools = true; };
  check =
    name: script:
    pkgs.runCommand "comfyui-vulkan-check-${name}"
      {
        nativeBuildInputs = [
          package
          package.interpreter
          package.modelutils
        ];
      }
      ''
        export HOME=$TMPDIR
        ${script}
        touch $out
      '';
in
{
  torch = check "torch" "python ${./check_torch.py} ${pins.nix.torch}";

  tests = check "tests" ''
    cp -r --no-preserve=mode ${lib.cleanSource ../.} source
    cd source
    export VK_DRIVER_FILES=${package.drivers}/pinned_lvp.json
    python -m pytest -m "not network" --ignore tests/packaging_checks
  '';

  module = pkgs.testers.runNixOSTest {
    name = "comfyui-vulkan";
    nodes.machine = {
      imports = [ module ];
      virtualisation.memorySize = 4096;
      systemd.tmpfiles.rules = [ "f /home/models/checkpoints/shared.safetensors" ];
      services.comfyui-vulkan = {
        enable = true;
        mode = "force";
        dataDir = "/srv/100% comfy";
        extraModelPaths.shared = {
          base_path = "/home/models";
          checkpoints = "checkpoints";
        };
        customNodes.example = pkgs.runCommand "example-node" { } ''
          install -D ${package.comfyui}/custom_nodes/example_node.py.example $out/__init__.py
        '';
      };
    };
    testScript = ''
      machine.wait_for_unit("comfyui-vulkan.service")
      machine.wait_for_open_port(8188)
      for route, expected in [
          ("system_stats", "llvmpipe"),
          ("models/checkpoints", "shared.safetensors"),
          ("object_info/Example", "Example"),
      ]:
          assert expected in machine.succeed(f"curl --fail http://127.0.0.1:8188/{route}"), route
      machine.succeed("test -f '/srv/100% comfy/user/comfyui.db'")
    '';
  };
}
