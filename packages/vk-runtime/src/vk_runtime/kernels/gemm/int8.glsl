// Loads aligned rows of int8 for the int8 engines, CHUNK at a time.

struct OWN(Row) { uint offset; };
struct OWN(Chunk) { uvec4 words; };

OWN(Row) OWN(row)(uint batch, uint row) { return OWN(Row)(locate(args.OWN(batches), batch) + row * args.OWN(pitch)); }

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    return OWN(Chunk)(load_bytes(element(args.OWN(base), row.offset + k, 1), CHUNK));
}

uvec4 OWN(bytes)(OWN(Chunk) chunk) { return chunk.words; }
