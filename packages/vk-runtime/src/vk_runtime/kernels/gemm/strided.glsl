// Loads a strided view.

#include "elements.glsl"

struct OWN(Row) { uint offset; };

OWN(Row) OWN(row)(uint batch, uint row) {
    return OWN(Row)(locate(args.OWN(batches), batch) + locate(args.OWN(rows), row));
}

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
#if OWN(ALIGNED)
    return OWN(load_aligned)(row.offset + k);
#else
    OWN(Chunk) chunk = OWN(zeros)();
    UNROLLED(lane, 8) {
        if (k + lane < args.OWN(k)) OWN(load_one)(chunk, lane, row.offset + (k + lane) * args.OWN(step));
    }
    return chunk;
#endif
}
