"""Progress bars."""

from tqdm import tqdm


def create_progress_bar(*, shown: bool = True, **options: object) -> tqdm:
    """Return a bar that is drawn on terminals only: in a log file, each update would add a line."""
    return tqdm(disable=None if shown else True, **options)
