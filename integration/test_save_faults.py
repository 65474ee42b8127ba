"""A few of `make save-chaos`'s seeds."""

from fuzz import saves


def test_seeded_saves_under_faults_a_full_store_a_race_and_a_kill(bucket):
    with saves.Savers() as savers:
        outcomes = [saves.run(seed, bucket, savers) for seed in (0, 1, 105, 108)]
    troubles = {outcome.partition(":")[0] for outcome in outcomes}
    assert troubles == {"faults only", "full", "race", "kill"}
