"""The package takes another ComfyUI. Stand-ins serve for nixpkgs, so this evaluates and builds nothing of it."""

OVERRIDDEN = """
let
  package = import ./nix/package.nix;
  result = package (builtins.mapAttrs (_: _: null) (builtins.functionArgs package) // {
    comfyuiSource = given.source;
    comfyuiWheels = given.wheels;
    lib.importTOML = path: builtins.fromTOML (builtins.readFile path);
    python3.interpreter = "python";
    callPackage = _: arguments: arguments;
    fetchFromGitHub = pin: "/pinned-${pin.rev}";
    runCommand = _: _: script: script;
    writeShellScriptBin = _: _: { overrideAttrs = attributes: attributes; };
  });
in [ result.passthru.comfyui result.passthru.python.comfyuiWheels ]
"""


def test_source_and_wheels_are_replaced(evaluate):
    wheels = {"comfy-kitchen": {"version": "9"}}
    script, passed_on = evaluate(OVERRIDDEN, {"source": "/another", "wheels": wheels})
    assert "/another $out" in script
    assert passed_on == wheels
    assert "/pinned-" in evaluate(OVERRIDDEN, {"source": None, "wheels": {}})[0]
