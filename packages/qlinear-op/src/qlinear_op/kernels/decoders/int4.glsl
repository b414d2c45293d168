// Signed four-bit integers, the low half of each byte first.

#include "rows.glsl"

struct OWN(Chunk) { uint word; };

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) { return OWN(Chunk)(load_bytes(OWN(address)(row, k / 2), 4).x); }

void OWN(decode)(OWN(Chunk) chunk, out float values[8]) {
    uint raised = chunk.word ^ 0x88888888u;
    interleave(integers(raised & 0x0f0f0f0fu) - 8.0, integers(raised >> 4 & 0x0f0f0f0fu) - 8.0, values);
}

EXACT_HALVES(OWN())
