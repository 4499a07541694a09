"""CTR rows, which count their shows and clicks, and earn an embedding by them.

`psbench_kernels.ctr_row` names the columns, and the kernels' reference has the equations.
"""

from dataclasses import dataclass

from psbench.config import Options, option
from psbench.tables.backend import Backend
from psbench.tables.optimizers import Step
from psbench_kernels import Array
from psbench_kernels.buffers import Padded
from psbench_kernels.ctr_row import CLICK, SHOW


@dataclass(frozen=True, kw_only=True)
class Ctr:
    cvm: bool = True  # whether the model sees the counts
    lr: float = 0.05
    initial_squares: float = 3.0
    bound: float = 10.0  # weights stay within ±bound
    miss_score: float = 0.1  # of a show without a click; a click scores 1
    embedx_threshold: float = 10.0
    init_range: float = 1e-4
    delete_threshold: float = 0.8
    expire_after: int = 30  # unless the table's bounds have another

    def apply(
        self,
        backend: Backend,
        rows: Array,
        numbers: Array | Padded,
        grads: Array,
        scale: float,
        step: Step,
    ) -> None:
        """Push `scale * grads`. They are means over the step's samples; the rule wants sums."""
        arguments = (
            scale * step.samples,
            self.lr * step.lr_scale,
            self.initial_squares,
            self.bound,
            self.miss_score,
            self.embedx_threshold,
            self.init_range,
        )
        backend.kernels.ctr_push(rows, numbers, grads, *map(float, arguments))

    def scores(self, counts: Array) -> Array:
        return self.miss_score * (counts[:, SHOW] - counts[:, CLICK]) + counts[:, CLICK]


@dataclass(frozen=True, kw_only=True)
class CtrOptions(Options):
    title = "CTR tables"
    table: str = option("plain", "ctr rows count shows and clicks.", choices=("plain", "ctr"))
    cvm: str = option("on", "Whether the model sees a CTR table's counts.", choices=("on", "off"))
    embedx_threshold: float = option(10.0, "The score that earns a CTR row its vector.", least=0)
    delete_threshold: float = option(0.8, "A shrink evicts CTR rows that score less.", least=0)

    def ctr_rule(self, lr: float = Ctr.lr) -> Ctr | None:
        """None for plain tables."""
        if self.table != "ctr":
            return None
        return Ctr(
            cvm=self.cvm == "on",
            lr=lr,
            embedx_threshold=self.embedx_threshold,
            delete_threshold=self.delete_threshold,
        )
