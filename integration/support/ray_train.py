"""The small training run, in a Ray Train worker, and a place for it on MinIO."""

from pyarrow.fs import S3FileSystem

from shardload.train import CheckpointManager


def arrow_filesystem(minio):
    login = {"access_key": minio["key"], "secret_key": minio["secret"], "region": "us-east-1"}
    return S3FileSystem(**login, endpoint_override=minio["endpoint_url"])


def manager_of(training):
    return CheckpointManager(
        training.model,
        optimizer=training.optimizer,
        state={"scheduler": training.scheduler, "scaler": training.scaler},
        rank_state={"data": training.loader},
    )
