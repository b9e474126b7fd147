// Compiled once for each instruction set, which TREADLE_ISA names.
#include "../kernels.h"

#define QUOTED_(x) #x
#define QUOTED(x) QUOTED_(x)
#define TABLE_(isa) isa##_kernels
#define TABLE(isa) TABLE_(isa)

#include TREADLE_ISA_HEADER
// The kernels, over that header.
#include "attention.h"
#include "elementwise.h"
#include "linear.h"
#include "logits.h"
#include "low_rank.h"

namespace treadle {

extern const Kernels TABLE(TREADLE_ISA) = {
    QUOTED(TREADLE_ISA),
    rotate,
    quantise_weights,
    quantise_row,
    quantise_remainder,
    multiply_panels,
    reduce_rows,
    expand_rows,
    finish_panel,
    normalise,
    add_choices,
    rotate_and_store,
    attend,
    fetch_row,
    chunk_peaks,
    chunk_masses,
    tally,
    collect,
    keep_ring,
    mask_logits,
};

}  // namespace treadle
