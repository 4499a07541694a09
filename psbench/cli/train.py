"""`psbench train` and `psbench infer`: keep a model, and use it."""

from typing import Any

from psbench.cli.ranks import on_all_ranks
from psbench.config import InferSettings, TrainSettings


def train(given: dict[str, Any]) -> None:
    """Train one model under one strategy, and save it as a checkpoint."""
    with on_all_ranks(given.get("timeout", TrainSettings.timeout)) as (cluster, progress):
        from psbench.training.train import train

        score = train(cluster, given, progress)
        if score and cluster.rank == 0:
            auc = "undefined (one class)" if score.auc is None else f"{score.auc:.4f}"
            print(
                f"AUC {auc}, log loss {score.log_loss:.4f}, on {score.rows:,} held-out rows after "
                f"{score.samples:,} samples.\nCheckpoint: {given['checkpoint']}"
            )


def infer(given: dict[str, Any]) -> None:
    """Predict each row of a file with a checkpoint."""
    settings = InferSettings(**given)
    with on_all_ranks(settings.timeout) as (cluster, progress):
        from psbench.training.infer import infer

        rows = infer(cluster, settings, progress)
        if cluster.rank == 0:
            print(f"Predicted {rows:,} rows: {settings.out}")
