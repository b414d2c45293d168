# The checkout's packages on the stock PyTorch, so that entering the shell compiles nothing large.
{
  mkShellNoCC,
  comfyui-vulkan-stock,
  deadnix,
  ruff,
  statix,
}:
let
  package = comfyui-vulkan-stock.override {
    withTestTools = true;
    extraPythonPackages = ps: [ ps.mypy ];
  };
in
mkShellNoCC {
  packages = [
    package
    package.interpreter
    package.modelutils
    deadnix
    ruff
    statix
  ];
  shellHook = ''
    for source in "$PWD"/packages/*/src; do
      export PYTHONPATH=$source''${PYTHONPATH:+:$PYTHONPATH}
    done
  '';
}
