"""What the table of quirks makes of drivers that the tests cannot open."""

from dataclasses import replace

import pytest

from vk_runtime.driver.adapter import Adapter, MatrixShape
from vk_runtime.driver.quirks import apply_quirks

BARE = Adapter(0, "GPU", "discrete", 0, 0, "", "", "1.3.0", ())
MATRICES = {"matrix_shape": MatrixShape(16, 16, 16), "int8_matrix_shape": MatrixShape(16, 16, 16)}
DOT4 = {"int8_dot": True}
RDNA3 = {**DOT4, "mixed_sign_dot": True}


def quirked(**reports):
    return apply_quirks(replace(BARE, **reports))


@pytest.mark.parametrize(
    ("reports", "real"),
    [
        pytest.param({"driver": "amd", **DOT4}, False, id="RDNA2 on Windows"),
        pytest.param({"driver": "amd", **RDNA3}, True, id="RDNA3 on Windows, without bf16"),
        pytest.param({"driver": "amd", **DOT4, "bf16_matrix": True}, True, id="RDNA4 on Windows"),
        pytest.param({"driver": "anv", "min_subgroup_size": 8, "name": "Iris Xe (TGL GT2)"}, False, id="Iris Xe"),
        pytest.param({"driver": "anv", "min_subgroup_size": 8, "name": "Arc A770 (DG2)"}, True, id="Arc A"),
        pytest.param({"driver": "anv", "min_subgroup_size": 16, "name": "Graphics (LNL)"}, True, id="Lunar Lake"),
    ],
)
def test_only_real_matrix_cores_are_used(reports, real):
    adapter = quirked(**MATRICES, **reports)
    assert bool(adapter.matrix_shape) == bool(adapter.int8_matrix_shape) == real


@pytest.mark.parametrize(
    ("reports", "gain"),
    [
        pytest.param({"driver": "radv", "mesa": (25, 0, 7), **DOT4}, "two fp16 products", id="MI50, Debian 13"),
        pytest.param({"driver": "radv", "mesa": (22, 3, 6), **RDNA3}, "matrix cores", id="RDNA3, Debian 12"),
        pytest.param({"driver": "anv", "mesa": (22, 3, 6), "name": "Arc A770 (DG2)"}, "matrix cores", id="Arc A"),
        pytest.param({"driver": "radv", "mesa": (25, 0, 7), **RDNA3, **MATRICES}, None, id="RDNA3, Debian 13"),
        pytest.param({"driver": "radv", "mesa": (26, 1, 6), **DOT4, "fp16_dot": True}, None, id="MI50, newest"),
        pytest.param({"driver": "radv", "mesa": (22, 3, 6)}, None, id="RX 580"),
        pytest.param({"driver": "anv", "mesa": (22, 3, 6), **RDNA3}, None, id="Iris Xe"),
        pytest.param({"driver": "amd", **DOT4}, None, id="RDNA2 on Windows"),
    ],
)
def test_a_newer_mesa_is_advised_only_where_it_would_be_faster(reports, gain):
    advice = quirked(**reports).faster_driver
    assert "Mesa 26.1" in advice and gain in advice if gain else not advice
