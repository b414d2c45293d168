"""torchvision's operators, histograms and distances, in the forms that ComfyUI's models use."""

import pytest
import torch
from torchvision import ops

from runtime.checks import check, seeded

pytestmark = pytest.mark.usefixtures("device")

BOXES = torch.tensor(
    [[0, 1.3, 2.1, 17.7, 12.2], [1, -9.1, -30.2, 60.3, 7.4], [1, 5.2, 5.1, 5.3, 5.4], [0, 9.1, 8.2, 3.3, 2.4]]
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("samples", "aligned"), [(-1, False), (-1, True), (2, True)])
def test_roi_align(dtype, samples, aligned):
    image = seeded(2, 3, 9, 11, dtype=dtype)
    check(ops.roi_align, image, BOXES.to(dtype), (3, 4), 0.5, samples, aligned, kind="indexing")


def test_a_region_in_no_image_is_an_error_and_a_huge_one_ends():
    image = torch.ones(1, 1, 4, 4, device="vk")
    assert ops.roi_align(image, torch.tensor([[0, -1e9, -1e9, 1e9, 1e9]]).to("vk"), 1).item() < 1e-9
    with pytest.raises(IndexError):
        ops.roi_align(image, BOXES.to("vk"), 2).cpu()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3)])
def test_deform_conv2d(masked, groups, offset_groups):
    image, weight, taps = seeded(2, 6, 9, 8), seeded(4, 6 // groups, 3, 2), 6 * offset_groups
    offset, mask = 2 * seeded(2, 2 * taps, 5, 6), seeded(2, taps, 5, 6) if masked else None
    bias = seeded(4) if masked else None
    check(ops.deform_conv2d, image, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask, kind="convolution")


def test_histograms():
    experts = seeded(3000, dtype=torch.int64).abs()
    check(torch.bincount, experts, minlength=100, kind="indexing")
    check(torch.bincount, experts.to(torch.uint8), seeded(3000), kind="indexing")
    check(torch.histc, experts.float(), 8, 0, 64, kind="indexing")
    with pytest.raises(RuntimeError, match="non-negative"):
        torch.bincount(-experts.to("vk"))


@pytest.mark.parametrize("points", [7, 40])
@pytest.mark.parametrize("order", [1, 2])
def test_cdist(points, order):
    check(torch.cdist, seeded(2, points, 3), seeded(5, 3), order)


def test_arange_into_a_tensor():
    check(lambda out: torch.arange(3, 15, 2, out=out), torch.zeros(2, 3, dtype=torch.int32))
    check(lambda out: torch.arange(5, out=out), torch.zeros(0))
