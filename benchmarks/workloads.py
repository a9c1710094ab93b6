"""The workloads of `fastrnn bench`, and the shapes around them that the suite also measures."""

from fastrnn._bench.workloads import DONE_RATE, WORKLOADS, named

__all__ = ["DONE_RATE", "ODD", "SWEEPS", "SWEPT", "TINY", "WORKLOADS", "named", "variants"]

# Sizes that fill no tile, and rollout steps of few environments.
ODD = ["sac,LSTM,H=100", "sac,LSTM,H=400", "sac,LSTM,B=10", "sac,I=3"]
ODD += ["step,B=16", "step,B=1", "step,GRU,B=1"]
# Next to no arithmetic, so the time is the host's.
TINY = [f"{cell},B=1,T=1,I=4,H=8{mode}" for mode in (",forward", "") for cell in ("LSTM", "GRU")]

SWEEPS = {
    "done": (0, 0.005, 0.05, 0.2, 0.5),
    "B": (1, 8, 64, 256, 640),
    "T": (1, 4, 16, 64, 160),
    "H": (16, 64, 128, 256, 257, 512, 1280),
}
SWEPT = ("sac", "sac,LSTM")


def variants(name: str) -> dict[str, str]:
    """What the time of a workload should not depend on, or be linear in."""
    workload = named(name)
    return {
        "base": f"{name},done=0",
        "done": f"{name},done=0.5",
        "B": f"{name},done=0,B={10 * workload.rows}",
        "T": f"{name},done=0,T={10 * workload.steps}",
    }
