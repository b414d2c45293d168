"""The emulator on short programs, with results worked out from AMD's descriptions of the instructions."""

import numpy as np
import pytest

from benchmarks.cards import counts
from benchmarks.cards.emulator import Dispatch, Fault, GlobalMemory, execute

START = 0x1000


def run(*lines, generation=10, threads=64):
    """Returns each thread's v1. s[0:1] holds the address of the results."""
    ending = ["v_lshlrev_b32 v9, 2, v0", "global_store_dword v9, v1, s[0:1]", "s_endpgm"]
    assembly = "\n".join(line if line.endswith(":") else f"\t{line}" for line in (*lines, *ending))
    contents = np.zeros(4 * threads, np.uint8)
    memory = GlobalMemory(contents, START, [range(START, START + len(contents))])
    profile = execute(Dispatch(assembly, generation, 1, threads, 64, 8192, [START, 0], memory))
    return contents.view(np.uint32).tolist(), profile


@pytest.mark.parametrize(
    ("instruction", "a", "b", "expected"),
    [
        ("v_dot4_i32_i8 v1, v2, v3, 5", 0x80FF027F, 0x80010303, 16384 - 1 + 6 + 381 + 5),
        ("v_dot4_i32_iu8 v1, v2, v3, 0 neg_lo:[1,0,0]", 0xFF, 0xFF, -255),
        ("v_dot2_f32_f16 v1, v2, v3, 1.0", 0x40003C00, 0x44004200, 0x41400000),  # 1 * 3 + 2 * 4 + 1
        ("v_pk_fma_f16 v1, v2, v3, v2 op_sel_hi:[0,1,1]", 0x40003C00, 0x44004200, 0x46004400),  # (6, 4)
        ("v_pk_add_f16 v1, v2, v3", 0x7BFF6800, 0x7BFF3C00, 0x7C006800),  # overflow, and 2048 + 1 rounded to even
        ("v_mul_f32 v1, v2, v3", 1, 0x7E800000, 0),  # a subnormal counts as zero
        ("v_bfe_i32 v1, v2, v3, 4", 0xA0, 4, -6),
        ("v_perm_b32 v1, v2, v3, 0xd0c0700", 0xAA000000, 0xBB, 0xFF00AABB),
        ("v_cvt_i32_f32 v1, -|v2|", 0x7F000000, 0, -(2**31)),
        ("v_fma_mix_f32 v1, 0, v2, v3 op_sel_hi:[0,1,0] ; cc200001 140e04ff 4a800000", 0x3C00, 0, 0x4A800000),
    ],
)
def test_an_instruction(instruction, a, b, expected):
    assert run(f"v_mov_b32 v2, {a:#x}", f"v_mov_b32 v3, {b:#x}", instruction)[0] == [expected % 2**32] * 64


def test_each_bit_is_replicated():
    program = "s_bitreplicate_b64_b32 s[4:5], 0x8f0f0001", "v_mov_b32 v1, s4", "v_add_u32 v1, s5, v1"
    assert run(*program, generation=9)[0] == [0xC0FF00FF + 3] * 64


def test_a_reduction_across_a_wave():
    steps = ["quad_perm:[1,0,3,2]", "quad_perm:[2,3,0,1]", "row_half_mirror", "row_mirror"]
    controls = [*(f"{step} row_mask:0xf" for step in steps), "row_bcast:15 row_mask:0xa", "row_bcast:31 row_mask:0xc"]
    sums = [f"v_add_u32_dpp v1, v1, v1 {control} bank_mask:0xf" for control in controls]
    results, _ = run("v_mov_b32 v1, v0", *sums, "v_readlane_b32 s4, v1, 63", "v_mov_b32 v1, s4", generation=9)
    assert results == [sum(range(64))] * 64


@pytest.mark.parametrize(("generation", "upper_half"), [(8, 0), (9, 0), (10, 0x1234)])
def test_a_half_result_keeps_the_other_half_only_on_rdna(generation, upper_half):
    results, _ = run("v_mov_b32 v1, 0x12345678", "v_cvt_f16_f32_e32 v1, 1.0", generation=generation)
    assert results[0] == upper_half << 16 | 0x3C00


def test_waves_part_at_a_branch_and_lanes_follow_their_mask():
    program = ["v_mov_b32 v1, 0", "BB1:", "v_cmpx_lt_u32 v1, v0", "s_cbranch_execz BB2", "v_add_nc_u32 v1, 50, v1"]
    results, _ = run(*program, "s_branch BB1", "BB2:", "s_mov_b64 exec, -1", threads=128)
    assert results == [-(-thread // 50) * 50 for thread in range(128)]


EXCHANGE = [
    "v_lshlrev_b32 v2, 2, v0",
    "ds_write_b32 v2, v0",
    "s_barrier",
    "v_xor_b32 v2, 0x100, v2",
    "ds_read_b32 v1, v2",
]


def test_waves_meet_at_a_barrier():
    assert run(*EXCHANGE, threads=128)[0] == [thread ^ 64 for thread in range(128)]


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ([line for line in EXCHANGE if line != "s_barrier"], "race"),
        ([*EXCHANGE, "v_lshlrev_b32 v2, 2, v0", "ds_write_b32 v2, v0"], "race"),
        (["v_lshlrev_b32 v2, 7, v0", "ds_read_b32 v1, v2"], "past its 8192 bytes"),
        (["s_add_u32 s0, s0, 4"], "none of the launch's tensors"),
        (["v_sad_u8 v1, v0, v0, 0"], "does not know"),
        (["v_mov_b32_dpp v1, v0 row_shr:1"], "does not know"),
    ],
)
def test_faults(program, complaint):
    with pytest.raises(Fault, match=complaint):
        run(*program, threads=128)


@pytest.mark.parametrize(("stride", "ways"), [(4, 1), (8, 2), (128, 32), (0, 1)])
def test_bank_conflicts(stride, ways):
    _, profile = run(f"v_mul_u32_u24 v2, {stride}, v0", "ds_read_b32 v1, v2")
    assert (profile.shared_cycles, profile.least_shared_cycles) == (2 * ways, 2)


def test_the_main_loop_is_the_one_with_most_products():
    body = ["v_dot4_i32_i8 v1, v2, v3, v1"] * 3 + ["v_exp_f32_e32 v4, v4", "v_mov_b32 v5, 0", "s_add_u32 s0, s0, 1"]
    lines = ["BB0:", "v_fma_f32 v1, v1, v1, v1", "s_cbranch_scc1 BB0", "BB1:", *body, "s_cbranch_scc0 BB1"]
    assert counts.main_loop("\n".join(lines), "gfx906").products_per_slot == 12 / 8
