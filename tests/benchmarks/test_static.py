"""The counts of compiled kernels: the instrument, then what it must find."""

import ctypes
import json

import pytest
import torch

import fastrnn
from benchmarks.static import counts, sass
from benchmarks.static.recording import Gpu, launches_on
from fastrnn._bench.workloads import named
from fastrnn._kernels.cuda import nvrtc
from tests import emulator
from tests.oracle import Problem, tf32
from tests.processes import python

# Each line of PTX is one instruction, and a loop adds its counter, its comparison and its branch.
BY_EYE = r"""
#define KEEP_LOOP _Pragma("unroll 1")
#define FMA asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(a));
#define MMA asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 " \
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
    : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) \
    : "r"(u.x), "r"(u.y), "r"(u.z), "r"(u.w), "r"(v.x), "r"(v.y));

extern "C" __global__ void steps(float* data, const int* turns) {
  float a = data[threadIdx.x];
  int step = turns[0];
  KEEP_LOOP do {
    FMA FMA FMA FMA FMA
    __syncthreads();
  } while (--step);
  data[threadIdx.x] = a;
}

extern "C" __global__ void tile(float4* sums, const uint4* wide, const uint2* narrow, int* turns) {
  float4 c = sums[threadIdx.x];
  const uint4 u = wide[threadIdx.x];
  const uint2 v = narrow[threadIdx.x];
  float a = u.x;
  int turn = turns[0];
  KEEP_LOOP do { MMA FMA FMA FMA MMA } while (--turn);
  sums[threadIdx.x] = c, turns[threadIdx.x] = a;
}

extern "C" __global__ void spills(float* data, int i) {
  float local[64];
  KEEP_LOOP for (int j = 0; j < 64; ++j) local[j] = data[j];
  data[threadIdx.x] = local[i];
}
"""


@pytest.fixture(scope="module")
def cubin():
    return nvrtc.load().compile("a.cu", {"a.cu": BY_EYE}, ["-arch=sm_90"])


def test_a_step_as_counted_by_eye(cubin):
    kernel = sass.disassemble(cubin, "steps")
    (loop,) = kernel.inner
    assert (loop.count("FFMA"), loop.count("BAR"), loop.count("BRA")) == (5, 1, 1)
    assert counts.step_instructions(kernel) == 5 + 1 + 3


def test_a_tile_as_counted_by_eye(cubin):
    kernel = sass.disassemble(cubin, "tile")
    (loop,) = kernel.inner
    assert (loop.count("HMMA"), loop.count("FFMA")) == (2, 3)
    # The compiler pads a dependent `mma` with instructions that do nothing.
    assert counts.instructions_per_mma(kernel) == (2 + 3 + 3 + loop.count("NOP")) / 2


def test_spills_as_counted_by_eye(cubin):
    spilled = {name: used["spilled"] for name, used in sass.resources(cubin).items()}
    assert spilled == {"steps": 0, "tile": 0, "spills": 64 * 4}


def test_inner_loops_are_multiplied_out(monkeypatch):
    listing = """
        /*0000*/ MOV R0, RZ ;
        /*0010*/ BAR.SYNC 0x0 ;
        /*0020*/ FFMA R1, R1, R1, R1 ;
        /*0030*/ @P0 BRA 0x20 ;
        /*0040*/ BRA.DIV UR4, 0x70 ;
        /*0050*/ @P1 BRA 0x10 ;
        /*0060*/ EXIT ;
        /*0070*/ WARPSYNC 0xffffffff ;
        /*0080*/ BRA 0x50 ;
    """
    monkeypatch.setattr(sass, "_dump", lambda *arguments: listing)
    kernel = sass.disassemble(b"", "any")
    assert counts.step_instructions(kernel, trips=(10,)) == 3 + 10 * 2
    with pytest.raises(ValueError, match="a number of trips for each loop"):
        counts.step_instructions(kernel)


@pytest.mark.emulated
def test_the_recorded_launches_are_those_that_the_driver_gets():
    problem = Problem("gru", 3, 2, 4, 6, frozen=("h0",))
    with tf32():
        problem.solve("cuda")
        with emulator.recorded_calls() as calls:
            problem.solve("cuda")
    made = ["gemm" if "Gemm" in call else call for call in calls if "cuCtx" not in call]
    recorded = counts.record(named("GRU,B=2,T=3,I=4,H=6"), Gpu(86, 8))
    assert [launch.name for launch in recorded] == made


@pytest.mark.emulated
def test_the_counted_operand_bytes_are_those_that_the_kernels_load():
    """One more step loads a step's operands. Backward stores as many bytes as it loads."""

    def loaded(steps, frozen):
        with emulator.setting("fresh_bytes", 0, ctypes.c_long) as counter, tf32():
            Problem("lstm", steps, 37, 48, 256, frozen=frozen).solve("cuda/team")
            return counter.value

    forward, both = (loaded(3, frozen) - loaded(2, frozen) for frozen in (("",), ()))
    workload = named("LSTM,B=37,T=2,I=48,H=256")
    found = counts.count(workload, counts.record(workload, Gpu(86, 8)))
    assert (found.step_bytes, found.backward_step_bytes) == (forward, 2 * (both - forward))


def test_torchs_own_launches_count():
    layer = fastrnn.GRU(4, 6).requires_grad_(False)
    with launches_on(Gpu(86, 8)) as recorded:
        layer(torch.empty(3, 2, 4))
    assert [launch.name for launch in recorded if not launch.cubin] == ["new_zeros"]  # the state


MOST_LAUNCHES = {"sac": 8, "ant": 8, "long_gru": 8, "long_lstm": 8, "hand": 20}
MOST_LAUNCHES |= {"legged": 8, "gear": 18, "factory": 18, "step": 1, "wide_step": 2}


def counted(*options):
    return json.loads(python("-m", "benchmarks.static", "--json", *options).stdout)


@pytest.mark.slow
def test_the_counts_meet_their_targets(tmp_path):
    found = counted("--keep", tmp_path)
    assert list(found) == ["sm_89", "sm_90"]
    for arch, of in found.items():
        assert all(of[name]["launches"] <= most for name, most in MOST_LAUNCHES.items())
        assert of["legged"]["step_bytes"] <= 11e6
        assert of["legged"]["backward_step_bytes"] <= 17e6
        assert all(each["shared_bytes"] <= 99 << 10 for each in of.values())
        assert of["sac"]["blocks"] >= 64
        assert min(of["long_gru"]["blocks"], of["long_lstm"]["blocks"]) >= 32
        assert all(of[name]["step_instructions"] <= 350 for name in ("sac", "ant", "long_gru"))
        assert all(of[name]["instructions_per_mma"] <= 6 for name in ("legged", "step"))
        assert not any(each["spills"] for each in of.values())
        (kept,) = (tmp_path / arch / "sac").glob("*row_forward.cubin")
        kernel = sass.disassemble(kept.read_bytes(), "row_forward")
        assert counts.step_instructions(kernel) == of["sac"]["step_instructions"]
