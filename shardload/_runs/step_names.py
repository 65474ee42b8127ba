"""The names that trainers give their steps. A folder's name ends in "/", as in a listing."""

import re
from typing import NamedTuple

from shardload._formats.listing import SUFFIXES

# A step's folder that holds a file of this name is passed over.
DAMAGED = "DAMAGED"
# Families: only the numbers of one can be compared.
DEEPSPEED, RAY_TRAIN, OWN = "global_stepN", "checkpoint_DATE", "step-N"
LIGHTNING_STEP, LIGHTNING_EPOCH, LIGHTNING_LAST = "step=N.ckpt", "epoch=N.ckpt", "last.ckpt"

_N = r"([0-9]{1,18})"
_DATE = r"([0-9]{4}-[0-9]{2}-[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}\.[0-9]{6})"
_COUNTED = r"(?:checkpoint|ckpt|(?:global_)?step|iter(?:ation)?|epoch)[-_]?"
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_OWN = re.compile(r"step-(0|[1-9][0-9]{0,17})(\.pt|/)")
_OWN_IN_RAY_TRAIN = re.compile(rf"step-{_N}_{_DATE}/")
_RAY_TRAIN = re.compile(rf"checkpoint_{_DATE}/")
# Some versions of Trainer write into "tmp-checkpoint-N", and then rename it.
_NUMBERED = re.compile(rf"(tmp-)?({_COUNTED}){_N}(?:/|{_SUFFIX})")
_PREFIXED = re.compile(rf"([A-Za-z][-A-Za-z_]*[-_]{_COUNTED}){_N}(?:{_SUFFIX})")
_LIGHTNING = re.compile(r"(?s)([^.].*?)(?:-v([0-9]{1,9}))?\.ckpt/?")
_LIGHTNING_COUNTS = {
    # Not a metric such as "loss_step=0.25" or "loss_epoch=0.25".
    family: re.compile(rf"(?<![a-z]){word}[-_=]?{_N}(?:\.0+)?(?![.0-9])")
    for family, word in ((LIGHTNING_STEP, "step"), (LIGHTNING_EPOCH, "epoch"))
}
# Where Accelerate, torchtitan, Lightning and Ray Train v1 put the steps, below the folder they got.
_HOLDS_STEPS = re.compile(
    r"(?s)(checkpoints?|lightning_logs|version_[0-9]+|\w+Trainer_[0-9a-f]{5}_[0-9]{5}_.*)/"
)


class StepName(NamedTuple):
    family: str
    number: int | None
    date: str = ""
    version: int = 0  # Lightning adds "-v1" where the name is taken
    is_temporary: bool = False

    @property
    def order(self) -> tuple[int, str, int]:
        return self.number or 0, self.date, self.version


def own_name(number: int) -> str:
    return f"step-{number}.pt"


def own_number(name: str) -> int | None:
    """Of "step-N.pt" or "step-N/"."""
    return int(match[1]) if (match := _OWN.fullmatch(name)) else None


def parse(name: str) -> StepName | None:
    """None if it is not a step's."""
    if match := _LIGHTNING.fullmatch(name):
        stem, version = match[1], int(match[2] or 0)
        if stem == "last":
            return StepName(LIGHTNING_LAST, None, version=version)
        for family, pattern in _LIGHTNING_COUNTS.items():
            if count := pattern.search(stem):
                return StepName(family, int(count[1]), version=version)
    if match := _NUMBERED.fullmatch(name):
        return StepName(f"{match[2]}N", int(match[3]), is_temporary=bool(match[1]))
    if match := _OWN_IN_RAY_TRAIN.fullmatch(name):
        return StepName(OWN, int(match[1]), match[2])
    if match := _RAY_TRAIN.fullmatch(name):
        return StepName(RAY_TRAIN, None, match[1])
    return None


def parse_prefixed(name: str) -> StepName | None:
    """Such as "model_step_100.pt". Beside steps with plain names, it is a copy or a by-product."""
    return StepName(f"{match[1]}N", int(match[2])) if (match := _PREFIXED.fullmatch(name)) else None


def is_own(name: str) -> bool:
    return bool(_OWN.fullmatch(name) or _OWN_IN_RAY_TRAIN.fullmatch(name))


def may_hold_steps(name: str) -> bool:
    return _HOLDS_STEPS.fullmatch(name) is not None
