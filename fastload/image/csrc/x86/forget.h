/* Undefines the macros that each_width.h defines for one vector width. */
#undef NAME
#undef TARGET
#undef Vector
#undef VECTOR_BYTES
#undef SIMD
#undef ADD_PRODUCTS
#undef LOAD_LANES
#undef LOAD_LANE_PAIRS
#undef EVEN_LANES
#undef ODD_LANES
