"""A built-in method is one file and one YAML."""

from pathlib import Path

import pytest

from runner.config.composition.compose import compose
from runner.methods.registry import METHODS

YAMLS = Path(__file__).parents[2] / "conf" / "rl_method"


def test_methods_and_yamls_pair_up():
    assert {file.stem for file in YAMLS.glob("*.yaml")} == METHODS.keys()


@pytest.mark.parametrize("name", METHODS)
def test_a_yaml_selects_its_method(name):
    method = compose([f"rl_method={name}"]).rl_method
    assert (type(method), method.name) == (METHODS[name], name)
