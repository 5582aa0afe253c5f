import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="table.txt"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def counts():
    """Genes x samples, with the heavy tail of real expression."""
    rng = np.random.default_rng(0)
    genes = [*(f"RPL{number}" for number in range(30)), *(f"GENE{number}" for number in range(970))]
    return pd.DataFrame(rng.poisson(rng.lognormal(3, 2, (1000, 1)), (1000, 3)), genes, ["S1", "S2", "S3"]).astype(float)
