# The comfyui-vulkan command, and its siblings in passthru.
{
  lib,
  stdenv,
  callPackage,
  fetchFromGitHub,
  runCommand,
  writeShellScriptBin,
  gitMinimal,
  glib,
  libglvnd,
  libx11,
  libxcb,
  libxext,
  mesa,
  python3,
  shaderc,
  vulkan-validation-layers,
  zlib,
  vulkanSupport ? true,
  extraPythonPackages ? _: [ ],
  withTestTools ? false,
  # Another ComfyUI's tree, and the wheels that it needs in other versions, in the form of requirements.toml.
  comfyuiSource ? null,
  comfyuiWheels ? { },
}:
let
  pin = (lib.importTOML ../pins.toml).comfyui;
  python = callPackage ./python.nix { inherit comfyuiWheels python3 vulkanSupport; };
  inherit (python.pkgs.comfyui-vulkan) version meta;

  testTools =
    ps:
    lib.attrVals (lib.importTOML ../pyproject.toml).dependency-groups.dev ps
    ++ lib.concatMap (package: package.optional-dependencies.test) [
      ps.comfyui-vulkan
      ps.comfyui-vulkan-modelutils
      ps.comfyui-vulkan-qlinear
      ps.comfyui-vulkan-runtime
    ];

  # Only ComfyUI's GLSL node needs comfy-angle, which older revisions of nixpkgs lack.
  required = ps: lib.filter (name: name != "comfy-angle" || ps ? comfy-angle);
  pythonEnv = python.withPackages (
    ps:
    [ ps.comfyui-vulkan ]
    ++ lib.attrVals (required ps (lib.importTOML ./requirements.toml).comfyui) ps
    ++ lib.attrVals (lib.attrNames comfyuiWheels) ps
    ++ lib.optionals withTestTools (testTools ps)
    ++ extraPythonPackages ps
  );

  pinnedSource = fetchFromGitHub {
    owner = "Comfy-Org";
    repo = "ComfyUI";
    inherit (pin) rev;
    hash = pin.narHash;
  };
  source = if comfyuiSource == null then pinnedSource else comfyuiSource;
  comfyui = runCommand "comfyui-${if comfyuiSource == null then pin.version else "overridden"}" { } ''
    cp -r --no-preserve=mode ${source} $out
    ${python3.interpreter} -m compileall -q --invalidation-mode unchecked-hash $out
  '';

  # Renamed, so that enter.py can turn off the host's copies of the same drivers by their file names.
  drivers = runCommand "comfyui-vulkan-drivers" { } ''
    mkdir $out
    for driver in radeon intel lvp; do
      cp ${mesa}/share/vulkan/icd.d/"$driver"_icd*.json $out/pinned_$driver.json
    done
  '';

  # What NVIDIA's driver and the wheels of custom nodes expect every system to have.
  libraries = lib.makeLibraryPath [
    stdenv.cc.cc
    glib
    libglvnd
    libx11
    libxcb
    libxext
    zlib
  ];

  settings = ''
    export COMFYUI_PATH=''${COMFYUI_PATH:-${comfyui}}
    export VKRT_SHADERC=''${VKRT_SHADERC:-${lib.getLib shaderc}/lib/libshaderc_shared.so}
    export LD_LIBRARY_PATH=${libraries}''${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export PATH=${gitMinimal}/bin''${PATH:+:$PATH}
    export PYTHONDONTWRITEBYTECODE=1
  ''
  + lib.optionalString withTestTools ''
    export VK_ADD_LAYER_PATH=${vulkan-validation-layers}/share/vulkan/explicit_layer.d
  '';

  command =
    name: arguments:
    writeShellScriptBin name ''
      ${settings}
      exec ${pythonEnv.interpreter} -P ${./enter.py} ${drivers} ${pythonEnv}/bin/${arguments} "$@"
    '';
in
(command "comfyui-vulkan" "python -P -m comfyui_vulkan.launcher").overrideAttrs {
  name = "comfyui-vulkan-${version}";
  passthru = {
    inherit
      comfyui
      drivers
      python
      version
      ;
    interpreter = command "python" "python";
    doctor = command "comfyui-vulkan-doctor" "python -P -m comfyui_vulkan";
    modelutils = command "modelutils" "modelutils";
  };
  meta = {
    inherit (meta) description license;
    mainProgram = "comfyui-vulkan";
    platforms = lib.platforms.linux;
  };
}
