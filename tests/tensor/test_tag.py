import pytest

from checkpoint.tensor.tag import Tag


@pytest.mark.parametrize("text", ["array", "a:", "a:b,,b", "jax:rbg", "torch:grad,device=cuda:0"])
def test_any_text_is_kept_exactly(text):
    assert str(Tag.parse(text)) == text


def test_details_are_whole_words_in_one_order():
    tag = Tag("t").adding(device="cuda:1", bit_type="complex32", needs_grad=True)
    tag = tag.adding(is_parameter=True, needs_grad=True)
    assert str(tag) == "t:parameter,grad,device=cuda:1,dtype=complex32"
    assert (tag.is_parameter, tag.device, tag.bit_type) == (True, "cuda:1", "complex32")
    assert tag.without_device() == Tag.parse("t:parameter,grad,dtype=complex32")
    assert not Tag.parse("hyperparameter:parameters").is_parameter
