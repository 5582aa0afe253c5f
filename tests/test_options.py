from dataclasses import dataclass

import pytest

from cellchoir.options import DESCRIPTIONS, document_parameters, select_options


def test_a_group_takes_its_own_keywords_and_keeps_other_defaults():
    @dataclass(frozen=True)
    class Group:
        size: int = 1
        name: str = "a"

    assert select_options(Group, {"size": 3, "unrelated": 0}) == Group(3, "a")


@pytest.mark.parametrize("own", ["", "\n\nParameters\n----------\nsample, size\n    Particular."])
@pytest.mark.parametrize("tail", ["", "\n\nReturns\n-------\nNothing."])
def test_shared_descriptions_complete_the_parameters_section(own, tail):
    def compute_nothing(sample, size, *, seed):
        pass

    compute_nothing.__doc__ = f"Summary.{own}{tail}"
    first = own or f"\n\nParameters\n----------\nsample\n    {DESCRIPTIONS['sample']}"
    assert document_parameters(compute_nothing).__doc__ == f"Summary.{first}\nseed\n    {DESCRIPTIONS['seed']}{tail}"
