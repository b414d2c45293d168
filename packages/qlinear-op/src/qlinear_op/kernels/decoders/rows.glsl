// The rows of a decoder's data, `pitch` bytes apart.

#include "codes.glsl"

struct OWN(Row) { uint number; };
OWN(Row) OWN(row)(uint batch, uint row) { return OWN(Row)(row); }

uint64_t OWN(address)(OWN(Row) row, uint byte) { return element(args.OWN(data), row.number * args.OWN(pitch) + byte, 1); }
