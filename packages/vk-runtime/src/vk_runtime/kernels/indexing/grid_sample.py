"""Plans grid_sample.comp."""

from ..core.arguments import Index, Read
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel, access
from ..core.plan import Plan
from ..core.storage import storage
from ..core.view import View, stride_order
from .picks import FOLDER, THREADS


def grid_sample(plan: Plan, image: View, grid: View, taps: int, padding: str, aligned: bool, out: View) -> View:
    order, dims = stride_order(out.strides), image.rank - 2
    base = image.strided(out.shape, (*image.strides[:2], *[0] * dims)).permute(order)
    point = grid.select(-1, 0).unsqueeze(1).expand(out.shape).permute(order)
    together = access(base, 4) == "ADJACENT" and access(point, 4) == "REPEATED"
    width = 4 if together and not any(stride % 4 for stride in image.strides[2:]) else 1
    kernel = Kernel(
        FOLDER / "grid_sample.comp",
        kind="indexing",
        label=f"grid sample {out.count}",
        groups=ceil_div(out.count, THREADS * width),
        cost=BYTE_COST * out.count * (taps**dims + 1) * out.dtype.itemsize,
        arguments={
            "source": image,
            "grid": Read(grid),
            "count": out.count,
            "base": Index.of(base.shape, base.strides),
            "point": Index.of(point.shape, point.strides),
            "coordinate_stride": grid.strides[-1],
            "sizes": image.shape[:1:-1],
            "strides": image.strides[:1:-1],
            "aligned": int(aligned),
        },
        defines={
            "DIMS": dims,
            "TAPS": taps,
            "ZEROS": padding == "zeros",
            "REFLECTS": padding == "reflection",
            "SIZE": image.dtype.itemsize,
            "DECODE": f"decode_{storage(image.dtype).name}",
        },
        width=width,
    )
    plan.launch(kernel, out.permute(order))
    return out
