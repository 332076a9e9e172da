"""How large a run's data may be. Each limit is checked before any long work."""

from jaxgpt.cluster.host_memory import spare_memory_bytes
from jaxgpt.errors import UserError

MAX_DATASETS = 100_000
MAX_SAMPLES = 10**13
MAX_PASSES = 10**9

_SHORTER = "Make the run shorter, or its evaluations fewer. It can be made longer when it resumes."


def check_datasets(count: int, key: str) -> None:
    if count > MAX_DATASETS:
        raise UserError(
            f"{key} names {count:,} datasets, and the limit is {MAX_DATASETS:,}. Join some with `jaxgpt data merge`."
        )


def check_samples(count: int) -> None:
    if count > MAX_SAMPLES:
        raise UserError(
            f"The run asks for over {MAX_SAMPLES:,} samples of one split, which is the limit. Their order would take "
            f"more memory than this host has. {_SHORTER}"
        )


def check_index(what: str, passes: int, size: int) -> None:
    """Refuse an index that takes `size` bytes to build if the system would kill the process for it, or deny them."""
    if size > (spare := spare_memory_bytes()):
        raise UserError(
            f"The order of {what} takes {size / 2**30:,.1f} GiB to build, more memory than this host has for it: "
            f"{spare / 2**30:,.1f} GiB, within any limit of the job, the container or `ulimit`. {_SHORTER}"
        )
    if passes > MAX_PASSES:
        raise UserError(f"The order of {what} is past the limit of {MAX_PASSES:,} passes over a dataset. {_SHORTER}")
