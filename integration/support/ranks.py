"""Ranks that can also be sent closures, and start with s3fs, Transformers and PEFT imported."""

import multiprocessing

from ray import cloudpickle

from tests.support import ranks

multiprocessing.set_forkserver_preload(["ray.cloudpickle", "s3fs", "peft", *ranks.SLOW_IMPORTS])


class Ranks(ranks.Ranks):
    dumps = staticmethod(cloudpickle.dumps)
