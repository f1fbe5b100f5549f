"""The numbers of samples that the `frames` objective encodes, which dominate its time on a CPU."""

from carq_cli.datasets import DATASET_NAMES
from carq_cli.training.data.sampling import ClipSampler
from carq_cli.training.objectives.base import HELD_BACK_SAMPLE_COUNT
from carq_cli.training.recipe import Recipe

# The limits on the number of augmented samples that a probe is fitted to.
MIN_PROBE_SAMPLE_COUNT, MAX_PROBE_SAMPLE_COUNT = 20, 2048
PROBE_SAMPLES_PER_HELD_BACK_SAMPLE = 5
MIN_HELD_BACK_SAMPLE_COUNT = 4


def has_few_frames(recipe: Recipe, frame_count: int) -> bool:
    """Return whether `steps_per_frame` for `frame_count` labelled frames is within `steps`."""
    return 0 < recipe.steps_per_frame * frame_count <= recipe.steps


def get_probe_sample_limit(recipe: Recipe) -> int:
    """Return the maximum number of probe samples, unless there are more labelled frames."""
    return min(recipe.sampling.pool or MAX_PROBE_SAMPLE_COUNT, MAX_PROBE_SAMPLE_COUNT)


def count_probe_samples(recipe: Recipe, sampler: ClipSampler) -> int:
    """Return the number of leading samples of `sampler` that the linear probe is fitted to.

    The first samples show each labelled frame once. Of a user's dataset, all of those are used, so
    that no rare class is missed.
    """
    frame_count = sum(sampler.corpus.frame_counts)
    max_count = max(frame_count, sampler.limit_sample_count(get_probe_sample_limit(recipe)))
    if recipe.probe_samples:
        return min(recipe.probe_samples, max_count)
    if has_few_frames(recipe, frame_count):
        count = max_count // 2
    else:
        count = max_count if recipe.min_epochs else recipe.steps * recipe.batch
    required_count = 0 if recipe.dataset in DATASET_NAMES else frame_count
    return min(max(count, required_count, MIN_PROBE_SAMPLE_COUNT), max_count)


def count_held_back_samples(recipe: Recipe, sampler: ClipSampler, probe_sample_count: int) -> int:
    """Return the maximum number of held-back samples.

    It is reduced if `probe_sample_count` omits some augmented samples of the training `sampler`. It
    does not depend on `recipe.steps`, so that a resumed run compares losses on the same samples.
    """
    if probe_sample_count >= sampler.limit_sample_count(get_probe_sample_limit(recipe)):
        return HELD_BACK_SAMPLE_COUNT
    count = probe_sample_count // PROBE_SAMPLES_PER_HELD_BACK_SAMPLE
    return min(max(count, MIN_HELD_BACK_SAMPLE_COUNT), HELD_BACK_SAMPLE_COUNT)
