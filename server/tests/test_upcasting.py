import torch
from cases import randn

from shardline.multimodal.upcasting import Upcasting


def test_a_widened_product_is_the_float32_one_rounded_once_and_other_functions_are_untouched():
    layer, x = torch.nn.Linear(300, 40).bfloat16(), randn(9, 300).bfloat16()
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile, Upcasting():
        found = torch.nn.functional.gelu(layer(x), approximate="tanh")
    product = torch.nn.functional.linear(x.float(), layer.weight.float(), layer.bias.float()).bfloat16()
    assert torch.equal(found, torch.nn.functional.gelu(product, approximate="tanh"))
    assert [event.input_dtypes for event in profile.events() if event.name == "aten::linear"] == [["float"] * 3]
