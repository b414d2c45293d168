# Python with our four packages, the wheels of requirements.toml and, on request, PyTorch built with USE_VULKAN.
{
  lib,
  stdenv,
  python3,
  fetchPypi,
  vulkanSupport,
  comfyuiWheels,
}:
let
  pins = lib.importTOML ../pins.toml;
  nameOf =
    requirement:
    lib.replaceStrings [ "_" "." ] [ "-" "-" ] (
      lib.toLower (lib.head (builtins.match "([A-Za-z0-9_.-]+).*" requirement))
    );
  resolve = ps: map (requirement: ps.${nameOf requirement});

  hasKornia = lib.meta.availableOn stdenv.hostPlatform python3.pkgs.kornia-rs;

  pinnedWheels = removeAttrs (lib.importTOML ./requirements.toml).wheels (lib.optional hasKornia "kornia");

  wheels =
    final: _prev:
    lib.mapAttrs (
      pname: wheel:
      final.buildPythonPackage {
        inherit pname;
        inherit (wheel) version;
        format = "wheel";
        src = fetchPypi {
          pname = lib.replaceStrings [ "-" ] [ "_" ] pname;
          inherit (wheel) version hash;
          format = "wheel";
          dist = wheel.python or "py3";
          python = wheel.python or "py3";
        };
        dependencies = resolve final (wheel.requires or [ ]);
      }
    ) (lib.recursiveUpdate pinnedWheels comfyuiWheels);

  ours =
    final: _prev:
    lib.mapAttrs' (
      folder: _:
      let
        src = ../packages + "/${folder}";
        manifest = lib.importTOML (src + "/pyproject.toml");
        inherit (manifest) project;
      in
      lib.nameValuePair project.name (
        final.buildPythonPackage {
          pname = project.name;
          inherit (project) version;
          inherit src;
          pyproject = true;
          build-system = resolve final manifest.build-system.requires;
          dependencies = resolve final project.dependencies;
          optional-dependencies.test = resolve final (project.optional-dependencies.test or [ ]);
          meta = {
            inherit (project) description;
            license = lib.getLicenseFromSpdxId project.license;
          };
        }
      )
    ) (builtins.readDir ../packages);

  vulkanTorch =
    _final: prev:
    {
      # Nothing else about it is changed, so it equals nixpkgs' torchWithVulkan and may come from the binary cache.
      torch = prev.torch.override { vulkanSupport = true; };
      # These use torch in their tests alone, so the cached builds serve.
      inherit (python3.pkgs) einops kornia-rs safetensors;
    }
    # These are rebuilt on the user's machine, where their long and partly flaky tests would only get in the way.
    // lib.genAttrs [
      "accelerate"
      "diffusers"
      "torchaudio"
      "torchcodec"
      "torchsde"
      "torchvision"
    ] (name: prev.${name}.overridePythonAttrs { doCheck = false; });

  python = python3.override {
    self = python;
    packageOverrides = lib.composeManyExtensions (
      [
        wheels
        ours
      ]
      ++ lib.optional vulkanSupport vulkanTorch
    );
  };
  found = python3.pkgs.torch.version;
in
lib.warnIf (
  found != pins.nix.torch
) "comfyui-vulkan is tested with PyTorch ${pins.nix.torch}, but this nixpkgs has ${found}." python
