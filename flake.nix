{
  description = "ComfyUI on any GPU with a Vulkan driver";

  # The revision is in the URL so that `nix flake update` cannot change PyTorch unnoticed.
  inputs.nixpkgs.url = "github:NixOS/nixpkgs/d5cc6833999746cffdfe0598f7bc801a57b887a9";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      pkgsFor = lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (
        system:
        import nixpkgs {
          inherit system;
          overlays = [ self.overlays.default ];
        }
      );
      eachSystem = outputsOf: lib.mapAttrs (_: outputsOf) pkgsFor;
    in
    {
      overlays.default = final: _prev: {
        comfyui-vulkan = final.callPackage ./nix/package.nix { };
        comfyui-vulkan-stock = final.comfyui-vulkan.override { vulkanSupport = false; };
        comfyui-vulkan-image = final.callPackage ./nix/image.nix { };
      };

      packages = eachSystem (pkgs: {
        inherit (pkgs) comfyui-vulkan comfyui-vulkan-stock;
        inherit (pkgs.comfyui-vulkan) doctor modelutils;
        inherit (pkgs.comfyui-vulkan.python.pkgs)
          comfyui-vulkan-runtime
          comfyui-vulkan-qlinear
          comfyui-vulkan-modelutils
          ;
        comfyui-vulkan-patches = pkgs.comfyui-vulkan.python.pkgs.comfyui-vulkan;
        default = pkgs.comfyui-vulkan-image;
        image = pkgs.comfyui-vulkan-image;
        image-stock = pkgs.comfyui-vulkan-image.override { comfyui-vulkan = pkgs.comfyui-vulkan-stock; };
      });

      # `nix run .#NAME` runs the package of that name. Only the default differs: `nix build` gives the image.
      apps = eachSystem (pkgs: {
        default = {
          type = "app";
          program = lib.getExe pkgs.comfyui-vulkan;
          meta = { inherit (pkgs.comfyui-vulkan.meta) description; };
        };
      });

      devShells = eachSystem (pkgs: {
        default = pkgs.callPackage ./nix/shell.nix { };
      });

      checks = eachSystem (
        pkgs:
        import ./nix/checks.nix {
          inherit pkgs;
          module = self.nixosModules.default;
        }
      );

      nixosModules.default =
        { pkgs, ... }:
        {
          imports = [ ./nix/module.nix ];
          services.comfyui-vulkan.package =
            lib.mkDefault
              self.packages.${pkgs.stdenv.hostPlatform.system}.comfyui-vulkan;
        };
    };
}
