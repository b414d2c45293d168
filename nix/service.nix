# The systemd unit, from the module's options. It uses builtins alone, so the tests evaluate it without nixpkgs.
{
  cfg,
  program,
  createFolder,
  nodesFolder,
  writeJSON,
}:
let
  inherit (builtins)
    attrValues
    concatMap
    concatStringsSep
    filter
    isList
    mapAttrs
    replaceStrings
    ;

  # systemd expands % everywhere. It unquotes command lines and lists of paths, and expands $ in the former.
  literal = replaceStrings [ "%" ] [ "%%" ];
  quote = text: literal ''"${replaceStrings [ "\\" "\"" "\n" ] [ "\\\\" "\\\"" "\\n" ] text}"'';
  commandLine = words: concatStringsSep " " (map (word: quote (replaceStrings [ "$" ] [ "$$" ] word)) words);

  toList = value: if isList value then value else [ value ];
  isAbsolute = value: builtins.isString value && builtins.substring 0 1 value == "/";
  modelFolders = filter isAbsolute (
    concatMap toList (concatMap attrValues (attrValues cfg.extraModelPaths))
  );
  readFolders = modelFolders ++ map (node: "${node}") (attrValues cfg.customNodes);

  # Declared nodes are one more search path, so nothing in the user's own custom_nodes is ever touched.
  searchPaths =
    mapAttrs (
      _: mapAttrs (_: value: if isList value then concatStringsSep "\n" value else value)
    ) cfg.extraModelPaths
    // {
      nixos-module.custom_nodes = nodesFolder;
    };

  capabilities = if cfg.port < 1024 then "CAP_NET_BIND_SERVICE" else "";
in
{
  description = "ComfyUI on Vulkan";
  wantedBy = [ "multi-user.target" ];
  wants = [ "network-online.target" ];
  after = [ "network-online.target" ];
  unitConfig.RequiresMountsFor = map quote ([ cfg.dataDir ] ++ readFolders);

  environment = mapAttrs (_: literal) (
    {
      COMFYUI_VULKAN_DATA = cfg.dataDir;
      HOME = cfg.dataDir;
      PYTHONUNBUFFERED = "1";
      XDG_CACHE_HOME = "/var/cache/comfyui-vulkan";
    }
    // (if cfg.device == null then { } else { PYTORCH_VULKAN_DEVICE = toString cfg.device; })
    // cfg.environment
  );

  serviceConfig = {
    # "+" runs it as root, once the mounts are there. The folder may not exist before, hence each "-" below.
    ExecStartPre = "+${
      commandLine [
        createFolder
        cfg.dataDir
        cfg.user
        cfg.group
      ]
    }";
    ExecStart = commandLine (
      [
        program
        "--vulkan=${cfg.mode}"
        "--listen=${cfg.listenAddress}"
        "--port=${toString cfg.port}"
        "--extra-model-paths-config=${writeJSON searchPaths}"
      ]
      ++ cfg.extraArgs
    );
    User = literal cfg.user;
    Group = literal cfg.group;
    WorkingDirectory = "-${literal cfg.dataDir}";
    CacheDirectory = "comfyui-vulkan";
    KillSignal = "SIGINT";
    Restart = "on-failure";
    RestartSec = 5;

    ProtectSystem = "strict";
    ProtectHome = "tmpfs";
    PrivateTmp = true;
    BindPaths = [ (quote "-${cfg.dataDir}") ];
    BindReadOnlyPaths = map (folder: quote "-${folder}") (filter (folder: folder != cfg.dataDir) readFolders);

    SupplementaryGroups = [
      "render"
      "video"
    ];
    DevicePolicy = "closed";
    DeviceAllow = [
      "char-drm rw"
      "char-nvidia* rw"
    ];

    # MemoryDenyWriteExecute is left off: PyTorch, cffi and lavapipe all generate code.
    AmbientCapabilities = capabilities;
    CapabilityBoundingSet = capabilities;
    LockPersonality = true;
    NoNewPrivileges = true;
    ProtectClock = true;
    ProtectControlGroups = true;
    ProtectHostname = true;
    ProtectKernelLogs = true;
    ProtectKernelModules = true;
    ProtectKernelTunables = true;
    ProtectProc = "invisible";
    RestrictAddressFamilies = "AF_INET AF_INET6 AF_NETLINK AF_UNIX";
    RestrictNamespaces = true;
    RestrictRealtime = true;
    RestrictSUIDSGID = true;
    SystemCallArchitectures = "native";
    SystemCallErrorNumber = "EPERM";
    SystemCallFilter = "@system-service";
    UMask = "0027";
  };
}
