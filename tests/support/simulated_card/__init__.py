"""Two simulated H100s, on which the unchanged engine runs with real values and no GPU.

They show wrong arithmetic, stray or unwritten memory, and misuse of graphs and downloads. They
cannot show races, dependent launch, the matrix units' rounding, NCCL or speed.
"""

import os
from pathlib import Path

IS_ON = "MEGARUN_SIMULATED_CARD" in os.environ


def environment():
    """In which every Python process has the cards. They cannot be taken out of one again."""
    here = Path(__file__).parent
    paths = [here / "startup", here.parents[1], os.environ.get("PYTHONPATH")]
    return os.environ | {
        "MEGARUN_SIMULATED_CARD": "1",
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }
