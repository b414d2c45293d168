"""Plans roi_align.comp."""

from ..core.arguments import Divisor, Read
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.view import View
from .picks import FOLDER, THREADS


def roi_align(plan: Plan, image: View, regions: View, scale: float, samples: int, aligned: bool, out: View) -> View:
    """`samples` are taken along each side of a bin; with 0, as many as the bin has pixels."""
    if not out.count:
        return out
    (images, channels, height, width), (down, across) = image.shape, out.shape[2:]
    per_bin = samples**2 or ceil_div(height, down) * ceil_div(width, across)
    kernel = Kernel(
        FOLDER / "roi_align.comp",
        kind="indexing",
        label=f"roi align {out.count}",
        groups=ceil_div(out.count, THREADS),
        cost=BYTE_COST * out.count * 4 * per_bin * image.dtype.itemsize,
        arguments={
            "image": Read(image),
            "regions": Read(regions),
            "fault": plan.fault,
            "count": out.count,
            "across": Divisor(across),
            "down": Divisor(down),
            "channels": Divisor(channels),
            "images": images,
            "height": height,
            "width": width,
            "strides": image.strides,
            "samples": samples,
            "scale": float(scale),
            "shift": 0.5 * aligned,
        },
    )
    plan.launch(kernel, out)
    return out
