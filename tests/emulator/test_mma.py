"""The emulated `mma`, against the layouts from which Triton emits the real one."""

import ctypes

import pytest
import torch

from tests import emulator

pytestmark = pytest.mark.emulated


def coordinates(operand, per_word, shape):
    """Rows and columns `[32 lanes, elements]` of operand 0 or 1, or of the sums."""
    language = pytest.importorskip("triton.experimental.gluon.language")
    from triton._C.libtriton import gluon_ir, ir

    context = ir.context()
    ir.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context)
    layout = language.NVMMADistributedLayout([2, 0], warps_per_cta=[1, 1], instr_shape=[16, 8])
    if operand is not None:
        layout = language.DotOperandLayout(operand, layout, per_word)
    linear = builder.to_linear_layout(layout._to_ir(builder), list(shape))

    def span(bases):  # each set bit of an index adds its base
        bits = torch.arange(1 << len(bases))[:, None] >> torch.arange(len(bases)) & 1
        return bits @ torch.tensor(bases)

    return (span(linear.lane_bases)[:, None] + span(linear.reg_bases)).unbind(-1)


@pytest.mark.parametrize(
    ("kind", "dtype"), list(enumerate([torch.float32, torch.float16, torch.bfloat16]))
)
def test_multiplies_matrices_laid_out_as_triton_does(kind, dtype):
    per_word = 4 // dtype.itemsize
    a, b, c = (
        torch.randint(-9, 10, shape).float()
        for shape in ((16, 8 * per_word), (8 * per_word, 8), (16, 8))
    )
    sums = c[coordinates(None, per_word, c.shape)]
    operands = [m[coordinates(i, per_word, m.shape)].to(dtype) for i, m in enumerate((a, b))]
    lanes = torch.tensor(
        [[part[lane].data_ptr() for part in (sums, *operands)] for lane in range(32)]
    )
    emulator.driver().emulated_mma(kind, ctypes.c_void_p(lanes.data_ptr()))
    assert torch.equal(sums, (c + a @ b)[coordinates(None, per_word, c.shape)])
