# services.comfyui-vulkan: its options and account. The unit is in service.nix.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkOption types;
  name = "comfyui-vulkan";
  cfg = config.services.${name};
  option =
    type: default: description:
    mkOption { inherit type default description; };
  absolutePath = types.strMatching "/[^\n]*";
  folders = types.either types.singleLineStr (types.listOf types.singleLineStr);

  isAnchored =
    section:
    lib.all (lib.hasPrefix "/") (
      if section ? base_path then
        [ section.base_path ]
      else
        lib.flatten (lib.attrValues (removeAttrs section [ "is_default" ]))
    );
in
{
  options.services.${name} = {
    enable = lib.mkEnableOption "ComfyUI on a Vulkan GPU";
    package = mkOption {
      type = types.package;
      description = "The flake's `comfyui-vulkan`, unless you choose `comfyui-vulkan-stock`.";
    };
    listenAddress = option types.singleLineStr "127.0.0.1" "Where to listen. ComfyUI has no login.";
    port = option types.port 8188 "The port to listen on.";
    openFirewall = option types.bool false "Whether to open the port in the firewall.";
    dataDir = option absolutePath "/var/lib/${name}" ''
      Holds models, outputs, settings and custom nodes. It is created if missing, and otherwise left as it is.
    '';
    user = option types.singleLineStr name "The account to run as. The default one is created.";
    group = option types.singleLineStr name "The group to run as. The default one is created.";
    extraModelPaths = option (types.attrsOf (types.attrsOf (types.either types.bool folders))) { } ''
      Further model folders, as sections of ComfyUI's `extra_model_paths.yaml`. The service reads them only.
    '';
    device = option (types.nullOr (types.either types.ints.unsigned types.singleLineStr)) null ''
      The GPU's index or part of its name, or several with commas. The default is the best discrete GPU.
    '';
    mode = option (types.enum [
      "auto"
      "force"
      "off"
    ]) "auto" "`auto` takes a GPU that beats the CPU, `force` any Vulkan device, and `off` the CPU.";
    customNodes = option (types.attrsOf types.path) { } ''
      Read-only custom nodes by name. They load beside those in the data folder's `custom_nodes`.
    '';
    extraPythonPackages = mkOption {
      type = types.functionTo (types.listOf types.package);
      default = _: [ ];
      defaultText = lib.literalExpression "ps: [ ]";
      description = "Python packages from nixpkgs for custom nodes.";
    };
    extraArgs = option (types.listOf types.str) [ ] "Further flags for ComfyUI.";
    environment = option (types.attrsOf types.str) { } "Further environment variables.";
  };

  config = lib.mkIf cfg.enable {
    assertions = lib.mapAttrsToList (key: section: {
      assertion = isAnchored section;
      message = "services.${name}.extraModelPaths.${key} needs an absolute base_path, or absolute folders.";
    }) cfg.extraModelPaths;

    systemd.services.${name} = import ./service.nix {
      inherit cfg;
      program = lib.getExe (cfg.package.override { inherit (cfg) extraPythonPackages; });
      createFolder = "${pkgs.writeShellScript "create-data-folder" ''
        [ -e "$1" ] || ${pkgs.coreutils}/bin/install -d -m 0750 -o "$2" -g "$3" "$1"
      ''}";
      nodesFolder = "${pkgs.linkFarm "custom-nodes" cfg.customNodes}";
      writeJSON = value: pkgs.writeText "extra_model_paths.yaml" (builtins.toJSON value);
    };

    users = {
      users = lib.mkIf (cfg.user == name) {
        ${name} = {
          isSystemUser = true;
          inherit (cfg) group;
        };
      };
      groups = lib.mkIf (cfg.group == name) { ${name} = { }; };
    };

    networking.firewall.allowedTCPPorts = lib.mkIf cfg.openFirewall [ cfg.port ];
  };
}
