"""Compares from_pretrained or save_pretrained with Transformers' own.

python -m fuzz.pretrained [COUNT] [save]
"""

import collections
import os
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a model on the Hub

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tests.support import model_types, saved_models
from tests.support.bucket import Bucket


def main(count, is_saving):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    names = model_types.all_types()
    random.Random(0).shuffle(names)
    # Most of the risk is in the types whose files differ from their state dict.
    converted = [name for name in names if get_checkpoint_conversion_mapping(name)]
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as root, Bucket(Path(root)) as bucket:
        for seed, name in enumerate(dict.fromkeys([*converted[:count], *names])):
            if outcomes["equal"] + outcomes["wrong"] == count:
                break
            bucket.reset()
            try:
                if is_saving:
                    saved_models.compare(name, seed, bucket.folder)
                else:
                    model_types.compare(name, seed, bucket)
                outcomes["equal"] += 1
                print(name, "is equal", flush=True)
            except model_types.Unusable:
                outcomes["not shrunk"] += 1
            except Exception as error:
                if "save_original_format=False" in str(error):
                    outcomes["refused"] += 1
                    print(name, error, flush=True)
                    continue
                outcomes["wrong"] += 1
                print(f"{name}, seed {seed}: {traceback.format_exc(-2)[-1500:]}", flush=True)
    print(dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100, "save" in sys.argv))
