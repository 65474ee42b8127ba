"""The small training run, in a Ray Train worker."""

from shardload.train import CheckpointManager


def manager_of(training):
    return CheckpointManager(
        training.model,
        optimizer=training.optimizer,
        state={"scheduler": training.scheduler, "scaler": training.scaler},
        rank_state={"data": training.loader},
    )
