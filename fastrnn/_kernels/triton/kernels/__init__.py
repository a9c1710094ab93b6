"""The Triton kernels. They use only what Triton 3.1 to 3.8 have in common.

Every sequence is flat, `[T * B, features]`. A row's step lies at the position
`step * step_stride + row * row_stride`, which serves both layouts. H is a compile-time constant;
T and B never are, so a new batch compiles nothing.

Recurrent weights come packed: rounded, and padded with zeros to `WIDTH` columns and by a tile of
lines. A streamed loop packs h likewise, and the gates' gradients are rounded as they are stored.
So no product rounds any of them again. In tf32, the biases' gradients sum rounded terms.

A product's depth is a run-time argument, or the compiler would unroll the whole loop and spill.
Time loops are `while` loops, which Triton does not pipeline: a step may read what the last stored.
"""
