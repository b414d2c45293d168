"""Runs full-size SD 1.5 through the server, and compares its picture with stock ComfyUI's in fp32."""

import argparse
import json
import re
from pathlib import Path

from PIL import Image

from testbed.seeded import write_checkpoints
from testbed.server import Servers, psnr, text_to_image

# The launcher's flags, and the least PSNR that passes.
PRECISIONS = {"default": ([], 40.0), "fp32": (["--force-fp32"], 66.0)}
TIERS = {"vulkan": {}, "portable": {"VKRT_TIER": "portable"}}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--sides", default="vulkan", help=f"any of {','.join(TIERS)}")
    parser.add_argument("--reference", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a shrunk model and picture, to try this out")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="gets the pictures and accuracy.json")
    options = parser.parse_args()
    size, steps = (32, 4) if options.tiny else (512, 20)

    with Servers() as group:
        reference = group.start_stock(options.reference, "--force-fp32", environment={"NVIDIA_TF32_OVERRIDE": "0"})
        servers = {
            (side, precision): group.start(*flags, environment=TIERS[side])
            for side in options.sides.split(",")
            for precision, (flags, _) in PRECISIONS.items()
        }
        # Seeded weights magnify rounding, so this shows what any GPU loses at default precision.
        yardstick = group.start_stock("cuda") if options.reference == "cuda" else None
        write_checkpoints(group.models, "sd15", tiny=options.tiny)

        workflow = text_to_image(width=size, height=size, steps=steps)
        expected = reference.run(workflow).tensor("pixels")
        print(f"The reference's pixels have a standard deviation of {expected.std():.3f}.", flush=True)
        if yardstick:
            print(f"CUDA at default precision: {psnr(yardstick.run(workflow).tensor('pixels'), expected):.1f} dB")
        pictures, figures = {"reference": expected}, {}
        for (side, precision), server in servers.items():
            name = f"{side}-{precision}"
            try:
                server.get("/system_stats")
                if failed := re.findall(r"self-test.*FAILED.*", server.log):
                    raise RuntimeError("\n".join(failed))
                outcome = server.run(workflow)
            except (RuntimeError, TimeoutError) as error:
                figures[name] = {"passed": False, "error": str(error)}
                print(name, error, flush=True)
                continue
            pictures[name] = outcome.tensor("pixels")
            decibels = psnr(pictures[name], expected)
            passed = decibels >= PRECISIONS[precision][1] and outcome.ran_on_gpu
            figures[name] = {"passed": passed, "psnr": decibels, "calls": outcome.calls}
            print(name, json.dumps(figures[name]), flush=True)

    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "accuracy.json").write_text(json.dumps(figures, indent=1))
        for name, picture in pictures.items():
            Image.fromarray((picture[0] * 255).round().astype("uint8")).save(options.out / f"{name}.png")
    return int(not all(found["passed"] for found in figures.values()))


if __name__ == "__main__":
    raise SystemExit(main())
