import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public photos (caltech16, uiuc_cars, formats) that the repository lacks."""
    folder = os.environ.get("SHAREDPARTS_DATA")
    if not folder:
        pytest.skip("set SHAREDPARTS_DATA to a folder of real photos (see docs/benchmarks.md)")
    return Path(folder)
