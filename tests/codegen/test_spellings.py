import pytest
import toy

from fp4tune.codegen.family import Option
from fp4tune.codegen.problem import parse_shape


def test_a_hyphen_may_stand_for_an_underscore_in_an_options_value():
    family = toy.Toy()
    family.options = (Option("activation", ("silu", "gelu_tanh"), ""), Option("group_size", ("32", "row"), ""))
    problem = family.problem([8], activation="GELU-tanh", group_size=-1)
    assert problem.variant_text == "activation=gelu_tanh,group_size=row"


def test_the_form_of_a_shape_is_shown_with_a_small_x():
    with pytest.raises(ValueError, match=r"Write MxEXPERTS\[xTOP\] or"):
        parse_shape("8", {"m": None, "experts": None, "top": 1})
