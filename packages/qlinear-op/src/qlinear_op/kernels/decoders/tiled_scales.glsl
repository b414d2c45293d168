// One-byte block scales as cuBLAS lays them out: tiles of 128 rows by 4 blocks, each stored as [32 rows][4][4 blocks].

uint OWN(block_scale)(OWN(Row) row, uint block) {
    uint tile = row.number / 128 * args.OWN(tiles_across) + block / 4;
    return load_element(args.OWN(scales), tile * 512 + row.number % 32 * 16 + row.number / 32 % 4 * 4 + block % 4, 1).x;
}
