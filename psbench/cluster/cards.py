"""GPUs that can be simulated, as NVIDIA's data sheets give them, and what counted work takes."""

from typing import NamedTuple

from psbench.record import Work

# Shares of a data sheet's peaks, and the host's time to start a kernel. None was measured.
_OF_ARITHMETIC, _OF_MEMORY, _OF_LINKS = 0.5, 0.5, 0.8
LAUNCH_S = 10e-6


class Card(NamedTuple):
    memory_gib: int
    tflops: float  # in float32, without tensor cores
    memory_gb_per_s: float
    pcie_gb_per_s: float  # each way
    nvlink_gb_per_s: float = 0  # each way

    @property
    def memory_bytes(self) -> int:
        return self.memory_gib * 2**30

    @property
    def host_bytes_per_s(self) -> float:
        return _OF_LINKS * self.pcie_gb_per_s * 1e9

    @property
    def peer_bytes_per_s(self) -> float:
        """To the other GPUs of its node. Without NVLink, each byte crosses PCIe twice."""
        return _OF_LINKS * self.nvlink_gb_per_s * 1e9 or self.host_bytes_per_s / 2

    def touching_s(self, size_bytes: float) -> float:
        return size_bytes / (_OF_MEMORY * self.memory_gb_per_s * 1e9)

    def step_s(self, work: Work, samples: float) -> float:
        """The model's forward and backward passes. The host launches while the card computes."""
        arithmetic_s = samples * work.flops / (_OF_ARITHMETIC * self.tflops * 1e12)
        busy_s = arithmetic_s + self.touching_s(samples * work.touched_bytes)
        return max(busy_s, work.launches * LAUNCH_S)


CARDS = {
    "t4": Card(16, 8.1, 320, 16),
    "rtx2080ti": Card(11, 13.4, 616, 16),
    "v100": Card(32, 15.7, 900, 16, 150),
    "a10": Card(24, 31.2, 600, 32),
    "a100-40gb": Card(40, 19.5, 1555, 32, 300),
    "a100": Card(80, 19.5, 2039, 32, 300),
    "l4": Card(24, 30.3, 300, 32),
    "l40s": Card(48, 91.6, 864, 32),
    "h100": Card(80, 67, 3350, 64, 450),
    "h200": Card(141, 67, 4800, 64, 450),
}


def card_named(model: str) -> str | None:
    """From what a driver calls it, such as NVIDIA A100-SXM4-40GB."""
    spelled = model.lower().replace(" ", "")
    matches = [name for name in CARDS if all(part in spelled for part in name.split("-"))]
    return max(matches, key=len, default=None)
